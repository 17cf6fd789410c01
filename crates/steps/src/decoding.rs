//! Recognises a loop that decodes: each turn picks a token from what a call gave, and the next turn's call gets that token.

use ruff_python_ast::visitor::{Visitor, walk_expr};
use ruff_python_ast::{Expr, ExprCall, Stmt};
use whyoom_knowledge::loops as known;

use crate::outline::called;

/// Loops inside the body are left out, or the loop over prompts would pass for one over tokens.
pub(crate) fn feeds_tokens_back(statement: &Stmt, body: &[Stmt]) -> bool {
    let mut flow = Flow::default();
    flow.run(body);
    let afresh = statement.as_for_stmt().map(|each| parts(&each.target)).unwrap_or_default();
    flow.tokens.retain(|name| !afresh.iter().any(|it| variable(it) == Some(name)));
    flow.run(body);
    flow.is_closed && !flow.acts
}

#[derive(Default)]
struct Flow<'a> {
    /// The variables that have picked tokens, and those that have what a call made of them.
    tokens: Vec<&'a str>,
    scores: Vec<&'a str>,
    /// A token was picked from such scores.
    is_closed: bool,
    /// An agent's last action may go into its policy too, but the turns of its environment are steps.
    acts: bool,
}

impl<'a> Flow<'a> {
    fn run(&mut self, block: &'a [Stmt]) {
        for statement in block {
            match statement {
                Stmt::Assign(assign) => {
                    assign.targets.iter().for_each(|it| self.bind(it, &assign.value, true))
                }
                Stmt::AugAssign(assign) => self.bind(&assign.target, &assign.value, false),
                Stmt::Expr(effect) => match &*effect.value {
                    Expr::Call(call) if matches!(called(call), "append" | "extend") => {
                        call.arguments.args.iter().for_each(|item| self.bind(&call.func, item, false));
                    }
                    _ => {}
                },
                Stmt::With(with) => self.run(&with.body),
                Stmt::Try(attempt) => self.run(&attempt.body),
                Stmt::If(choice) => {
                    self.run(&choice.body);
                    choice.elif_else_clauses.iter().for_each(|clause| self.run(&clause.body));
                }
                _ => {}
            }
        }
    }

    fn bind(&mut self, target: &'a Expr, value: &'a Expr, replaces: bool) {
        let calls = || parts(value).into_iter().filter_map(Expr::as_call_expr);
        self.acts |= calls().any(|call| called(call) == "step" && call.arguments.len() == 1);
        self.is_closed |= calls().filter(|call| picks(call)).flat_map(operands).any(|it| self.has_scores(it));
        let (has_tokens, has_scores) = (self.has_tokens(value), self.has_scores(value));
        let targets = target.as_tuple_expr().map_or(std::slice::from_ref(target), |tuple| &tuple.elts);
        for target in targets {
            let Some(name) = variable(target).filter(|name| *name != "self") else { continue };
            for (names, has) in
                [(&mut self.tokens, has_tokens), (&mut self.scores, has_scores && !has_tokens)]
            {
                names.retain(|known| *known != name || !(replaces && target.is_name_expr()));
                names.extend(has.then_some(name));
            }
        }
    }

    fn has_tokens(&self, value: &'a Expr) -> bool {
        match value {
            Expr::Name(name) => self.tokens.contains(&name.id.as_str()),
            Expr::Call(call) if picks(call) => true,
            Expr::Call(call) if known::JOINS_TOKENS.contains(&called(call)) => {
                operands(call).any(|it| self.has_tokens(it))
            }
            Expr::Call(call) => self.has_tokens(&call.func),
            Expr::Attribute(it) => self.has_tokens(&it.value),
            Expr::Subscript(it) => self.has_tokens(&it.value),
            Expr::BinOp(it) => self.has_tokens(&it.left) || self.has_tokens(&it.right),
            Expr::If(it) => self.has_tokens(&it.body) || self.has_tokens(&it.orelse),
            Expr::List(it) => it.elts.iter().any(|item| self.has_tokens(item)),
            Expr::Tuple(it) => it.elts.iter().any(|item| self.has_tokens(item)),
            _ => false,
        }
    }

    fn has_scores(&self, value: &'a Expr) -> bool {
        parts(value).into_iter().any(|part| match part {
            Expr::Name(name) => self.scores.contains(&name.id.as_str()),
            Expr::Call(call) => !self.has_tokens(part) && operands(call).any(|it| self.has_tokens(it)),
            _ => false,
        })
    }
}

/// Python's own `max` is of plain numbers.
fn picks(call: &ExprCall) -> bool {
    known::picks_token(called(call)) && (called(call) != "max" || call.func.is_attribute_expr())
}

/// A call's receiver and arguments.
fn operands(call: &ExprCall) -> impl Iterator<Item = &Expr> {
    let receiver = call.func.as_attribute_expr().map(|it| &*it.value);
    receiver.into_iter().chain(&call.arguments.args).chain(call.arguments.keywords.iter().map(|it| &it.value))
}

fn variable(target: &Expr) -> Option<&str> {
    match target {
        Expr::Attribute(it) => variable(&it.value),
        Expr::Subscript(it) => variable(&it.value),
        _ => Some(&target.as_name_expr()?.id),
    }
}

/// An expression and all that is in it.
fn parts(whole: &Expr) -> Vec<&Expr> {
    struct Parts<'a>(Vec<&'a Expr>);
    impl<'a> Visitor<'a> for Parts<'a> {
        fn visit_expr(&mut self, expression: &'a Expr) {
            self.0.push(expression);
            walk_expr(self, expression);
        }
    }
    let mut found = Parts(Vec::new());
    found.visit_expr(whole);
    found.0
}

#[cfg(test)]
mod tests {
    use whyoom_evidence::LoopTrait::FeedsTokensBack;

    use crate::Outline;

    fn decodes(header: &str, body: &str) -> bool {
        let text = format!("{header}:\n    {}\n", body.replace('\n', "\n    "));
        Outline::of(&text).loops[0].traits.contains(&FeedsTokensBack)
    }

    #[test]
    fn a_token_that_goes_into_the_next_call_is_decoding() {
        for body in [
            "scores, past = model(tokens, past)\ntokens = scores.argmax(-1)",
            "logits = model(ids[:, -8:]).logits / t\nnew = torch.multinomial(logits.softmax(-1), 1)\nids = torch.cat([ids, new], 1)",
            "with torch.no_grad():\n    out.append(model(torch.tensor([out]))[0, -1].argmax().item())",
            "y, h = decoder(word, h)\nif greedy:\n    _, top = y.topk(1)\nelse:\n    top = sample_top_p(y)\nword = top.squeeze()",
            "ids[:, t] = model(input_ids=ids).argmax(-1)[:, t]",
        ] {
            assert!(decodes("for t in range(n)", body) && decodes("while True", body), "{body}");
        }
    }

    #[test]
    fn predictions_actions_and_prompts_are_not() {
        for body in [
            "x = load(t)\nx = model(x).argmax(1)",
            "guesses.append(model(t).argmax(1))\nbest = max(best, accuracy(guesses))",
            "action = policy(state, action).argmax()\nstate, reward = env.step(action)",
            "for _ in range(n):\n    tokens = model(tokens).argmax(-1)",
            "t = model(t).argmax(1)",
        ] {
            assert!(!decodes("for t in data", body), "{body}");
        }
    }
}
