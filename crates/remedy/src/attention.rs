//! Fused attention, which never makes the matrix of scores.

use whyoom_source::{Kind, Node, Role};

use crate::draft::{Draft, operand};
use crate::scene::Scene;

const MINUS_INFINITY: [&str; 6] =
    ["float('-inf')", "-float('inf')", "-math.inf", "-torch.inf", "-np.inf", "-inf"];

pub fn fuse(scene: &Scene, draft: &mut Draft) -> Option<()> {
    let (project, before) = (scene.project, draft.edits.len());
    let asked = project.named(Kind::Keyword, "attn_implementation").filter_map(Node::value);
    draft.edits.extend(
        asked.filter(|it| it.is(Kind::Text) && it.name() == "eager").map(|it| it.replaced("\"sdpa\"")),
    );
    for call in project.every(Kind::Call).filter(|call| drops_weights(*call) && scene.ran(*call)) {
        draft.set_keyword(call, "need_weights", "False")?;
    }
    for node in project.nodes() {
        if let Some(attention) = Attention::ending_in(node).filter(|_| scene.ran(node)) {
            attention.replace(node, draft);
        }
    }
    (draft.edits.len() > before).then_some(())
}

/// Whether this is a call of `nn.MultiheadAttention` whose second result, the weights, is thrown away.
fn drops_weights(call: Node) -> bool {
    let takes_first = call
        .under(Kind::Subscript, Role::Value)
        .and_then(|it| it.child(Role::Index))
        .is_some_and(|it| it.text() == "0");
    let target = call.under(Kind::Assign, Role::Value).and_then(|it| it.child(Role::Target));
    let ignores_second = target
        .is_some_and(|it| it.is(Kind::Tuple) && it.children().nth(1).is_some_and(|it| it.text() == "_"));
    (takes_first || ignores_second)
        && call.keyword("need_weights").is_none()
        && call.callee().into_iter().flat_map(Node::identities).any(|it| it.is_call(&["MultiheadAttention"]))
}

/// The operands of an operation with this sign.
fn operands<'a>(node: Node<'a>, sign: &str) -> Option<(Node<'a>, Node<'a>)> {
    let [left, right] = node.children().collect::<Vec<_>>()[..] else { return None };
    (node.is(Kind::Operation) && node.operator() == sign).then_some((left, right))
}

/// The first argument of a function of torch's, or the receiver of the method of that name; and the other arguments.
fn applied<'a>(node: Node<'a>, name: &str) -> Option<(Node<'a>, Vec<Node<'a>>)> {
    let mut arguments = Some(node).filter(|it| it.is_call(&[name]))?.arguments();
    let first = if node.comes_from(&["torch"]) { arguments.next() } else { node.receiver() }?;
    Some((first, arguments.collect()))
}

fn product(node: Node<'_>) -> Option<(Node<'_>, Node<'_>)> {
    operands(node, "@")
        .or_else(|| applied(node, "matmul").and_then(|(left, rest)| Some((left, *rest.first()?))))
}

/// Attention as it is written out by hand: `dropout(softmax(masked(q @ k.transpose(-2, -1) * scale))) @ v`.
#[derive(Default)]
struct Attention<'a> {
    arguments: Vec<String>,
    /// The statements that only pass the scores on, latest first.
    steps: Vec<Node<'a>>,
}

impl<'a> Attention<'a> {
    /// The expression that a variable stands for, if the statement just before gave it that and nothing else reads it.
    fn value_of(&mut self, node: Node<'a>) -> Node<'a> {
        let [write] = node.reaching()[..] else { return node };
        let given = write
            .under(Kind::Assign, Role::Target)
            .filter(|it| it.onwards().nth(1) == Some(node.statement()));
        let mut reads = write.occurrences().filter(|it| !it.is_written() && it.reaching().contains(&write));
        match given.and_then(|it| Some((it, it.value()?))).filter(|_| reads.all(|it| it == node)) {
            Some((statement, value)) => {
                self.steps.push(statement);
                value
            }
            None => node,
        }
    }

    fn through(&mut self, node: Node<'a>) -> Node<'a> {
        if node.is(Kind::Name) { self.value_of(node) } else { node }
    }

    fn ending_in(end: Node<'a>) -> Option<Attention<'a>> {
        let ((weights, values), mut it) = (product(end)?, Attention::default());
        let mut node = it.through(weights);
        let layer = node.callee().filter(|it| it.is_own_attribute());
        if let Some(layer) = layer.filter(|it| it.identities().iter().any(|made| made.is_call(&["Dropout"])))
        {
            it.arguments.push(format!("dropout_p={0}.p if {0}.training else 0.0", layer.text()));
            node = it.through(node.positional(0)?);
        }
        let (scores, _) =
            applied(node, "softmax").filter(|(_, rest)| matches!(rest[..], [dim] if dim.text() == "-1"))?;
        node = it.through(scores);
        if let Some((scores, rest)) = applied(node, "masked_fill") {
            let [hidden, filling] = rest[..] else { return None };
            MINUS_INFINITY.contains(&&*filling.text().replace('"', "'")).then_some(())?;
            it.arguments.push(format!("attn_mask=~{}", operand(hidden)));
            node = it.through(scores);
        }
        let times = operands(node, "*").map(|(scores, factor)| (scores, factor.text().to_owned()));
        let (scores, scale) = times
            .or_else(|| {
                operands(node, "/").map(|(scores, divisor)| (scores, format!("1 / {}", operand(divisor))))
            })
            .unwrap_or((node, "1.0".into()));
        it.arguments.push(format!("scale={scale}"));
        let (queries, transposed) = product(it.through(scores))?;
        let (keys, dimensions) = applied(transposed, "transpose")?;
        let dimensions: Vec<_> = dimensions.into_iter().map(Node::text).collect();
        matches!(dimensions[..], ["-2", "-1"] | ["-1", "-2"]).then_some(())?;
        it.arguments.splice(0..0, [queries, keys, values].map(|it| it.text().to_owned()));
        let has_own_lines = |step: &Node| {
            step.onwards().nth(1).is_some_and(|next| next.line() > step.last_line())
                && step.preceded_by("").is_some()
        };
        it.steps.iter().all(has_own_lines).then_some(it)
    }

    fn replace(self, end: Node, draft: &mut Draft) {
        draft.import(end, "torch");
        draft.edits.extend(self.steps.iter().map(|step| step.lines_removed()));
        let arguments = self.arguments.join(", ");
        draft
            .edits
            .push(end.replaced(format!("torch.nn.functional.scaled_dot_product_attention({arguments})")));
    }
}
