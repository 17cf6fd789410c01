//! Tiny made-up heaps, and the paths that come out of them.

use whyoom_evidence::units::MIB;

use super::*;

#[derive(Default)]
struct Thing {
    type_name: &'static str,
    description: Description,
    references: Vec<(Object, Reference, Link)>,
    outside: usize,
}

#[derive(Default)]
struct Toy {
    things: Vec<Thing>,
    roots: Roots,
}

impl Toy {
    fn add(&mut self, type_name: &'static str) -> Object {
        self.things.push(Thing { type_name, ..Thing::default() });
        self.things.len() * 8
    }

    fn thing(&mut self, object: Object) -> &mut Thing {
        &mut self.things[object / 8 - 1]
    }

    fn tensor(&mut self, address: usize) -> Object {
        let object = self.add("Tensor");
        let block = Held { bytes: MIB, count: 1, ..Held::default() };
        self.thing(object).description.data =
            Some(Data { address, block: Some(block), foreign: 0, visible: MIB, is_sole: true });
        object
    }

    fn link(&mut self, from: Object, to: Object, reference: Reference, link: Link) {
        self.thing(from).references.push((to, reference, link));
    }

    fn attribute(&mut self, from: Object, name: &str, to: Object) {
        self.link(from, to, Reference::Plain, Link::Attribute(name.into()));
    }

    fn global(&mut self, name: &str, object: Object) {
        let root = Root::Global { module: "__main__".into(), file: String::new(), name: name.into() };
        self.roots.user.resize(1, Vec::new());
        self.roots.user[0].push((root, object));
    }

    fn survey(mut self) -> Vec<Holding> {
        let roots = std::mem::take(&mut self.roots);
        survey(&mut self, roots, &[]).holdings
    }

    fn summary(self) -> Vec<String> {
        let mib = |holding: &Holding| holding.blocks.iter().map(|block| block.bytes).sum::<u64>() / MIB;
        self.survey().iter().map(|holding| format!("{} {} MiB", holding.path, mib(holding))).collect()
    }
}

impl Heap for Toy {
    fn open(&mut self, object: Object, out: &mut Vec<(Object, Reference)>) -> Description {
        out.extend(self.thing(object).references.iter().map(|(to, reference, _)| (*to, *reference)));
        self.thing(object).description
    }
    fn name(&mut self, object: Object, _: usize, targets: &[Object]) -> Vec<Name> {
        let references = &self.thing(object).references;
        let name = |target| Name::Link(references.iter().find(|r| r.0 == target).unwrap().2.clone());
        targets.iter().copied().map(name).collect()
    }
    fn type_name(&mut self, object: Object) -> Option<String> {
        Some(self.thing(object).type_name.into())
    }
    fn shape(&mut self, _: Object) -> Option<Shape> {
        None
    }
    fn limit(&mut self, _: Object) -> Option<u64> {
        None
    }
    fn author(&mut self, _: Object) -> Option<crate::Author> {
        None
    }
    fn containers(&mut self, visit: &mut dyn FnMut(Object)) {
        (1..=self.things.len()).for_each(|index| visit(index * 8));
    }
    fn native_roots(&mut self, held: &[Object]) -> Vec<(Root, Object)> {
        let handlers = held.iter().filter(|&&object| self.thing(object).type_name == "handler");
        handlers.map(|&object| (Root::Registered(whyoom_evidence::Registry::AtExit), object)).collect()
    }
    fn reference_count(&mut self, object: Object) -> Option<usize> {
        let inside = self.things.iter().flat_map(|thing| &thing.references).filter(|r| r.0 == object).count();
        Some(inside + self.thing(object).outside)
    }
    fn prominence(&mut self, object: Object) -> u8 {
        u8::from(self.thing(object).type_name == "Job")
    }
    fn cycle_name(&mut self, object: Object) -> (String, Option<(String, u32)>) {
        (self.thing(object).type_name.into(), None)
    }
    fn must_stop(&mut self, _: usize) -> bool {
        false
    }
}

#[test]
fn indices_are_erased_and_storage_is_counted_once() {
    let mut toy = Toy::default();
    let rows = toy.add("list");
    toy.global("rows", rows);
    for index in 0..10 {
        let (row, tensor) = (toy.add("dict"), toy.tensor(index / 2));
        toy.link(rows, row, Reference::Plain, Link::Item);
        toy.link(row, tensor, Reference::Plain, Link::Key("image".into()));
    }
    assert_eq!(toy.summary(), [r#"rows[*]["image"] 5 MiB"#]);
}

#[test]
fn a_longer_plain_path_beats_a_closure() {
    let mut toy = Toy::default();
    let (hook, outer, inner, tensor) = (toy.add("function"), toy.add("A"), toy.add("B"), toy.tensor(1));
    toy.global("hook", hook);
    toy.global("outer", outer);
    toy.link(hook, tensor, Reference::Indirect, Link::Closure("x".into()));
    toy.attribute(outer, "inner", inner);
    toy.attribute(inner, "x", tensor);
    assert_eq!(toy.summary(), ["outer.inner.x 1 MiB"]);
}

#[test]
fn a_shared_history_belongs_to_the_older_variable() {
    let mut toy = Toy::default();
    let (loss, hidden) = (toy.add("Tensor"), toy.add("Tensor"));
    toy.global("loss", loss);
    toy.global("hidden", hidden);
    let mut nodes = Vec::new();
    for index in 0..10 {
        let (node, saved) = (toy.add("Node"), toy.tensor(index));
        toy.thing(node).description.graph_node = true;
        toy.link(node, saved, Reference::Plain, Link::Graph);
        nodes
            .last()
            .copied()
            .into_iter()
            .for_each(|older| toy.link(node, older, Reference::Plain, Link::Graph));
        nodes.push(node);
    }
    toy.link(loss, nodes[9], Reference::History(9), Link::Graph);
    toy.link(hidden, nodes[8], Reference::History(8), Link::Graph);
    let holdings = toy.survey();
    assert_eq!((holdings[0].path.to_string().as_str(), holdings[0].graph_nodes), ("hidden.grad_fn", 9));
    assert_eq!(holdings[0].rivals[0].to_string(), "loss");
}

#[test]
fn two_tiny_histories_in_one_list_are_named() {
    let mut toy = Toy::default();
    let losses = toy.add("list");
    toy.global("losses", losses);
    for age in 0..2 {
        let (loss, node) = (toy.add("Tensor"), toy.add("Node"));
        toy.thing(node).description.graph_node = true;
        toy.link(losses, loss, Reference::Plain, Link::Item);
        toy.link(loss, node, Reference::History(age), Link::Graph);
    }
    assert_eq!(toy.summary(), ["losses[*].grad_fn 0 MiB"]);
}

#[test]
fn what_a_registry_keeps_is_named_after_it() {
    let mut toy = Toy::default();
    for index in 0..3 {
        let (handler, tensor) = (toy.add("handler"), toy.tensor(index));
        toy.attribute(handler, "weights", tensor);
        toy.thing(handler).outside = 1;
    }
    assert_eq!(toy.summary(), ["atexit.<handlers>.weights 3 MiB"]);
}

#[test]
fn garbage_is_a_cycle_unless_something_outside_holds_it() {
    let mut toy = Toy::default();
    for index in 0..4 {
        let (job, callback, tensor) = (toy.add("Job"), toy.add("method"), toy.tensor(index));
        toy.attribute(job, "done", callback);
        toy.attribute(callback, "__self__", job);
        toy.attribute(job, "output", tensor);
        toy.thing(job).outside = usize::from(index == 0);
    }
    assert_eq!(toy.summary(), ["<Job>.output 1 MiB", "the cycle Job.done.__self__ is Job: Job.output 3 MiB"]);
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    let mut toy = Toy::default();
    let mut cell = toy.add("Cell");
    toy.global("head", cell);
    for _ in 0..200_000 {
        let next = toy.add("Cell");
        toy.attribute(cell, "next", next);
        cell = next;
    }
    let tensor = toy.tensor(1);
    toy.attribute(cell, "value", tensor);
    assert_eq!(toy.summary(), ["head.next.value 1 MiB"]);
}

#[test]
fn functions_that_each_wrap_the_last_are_one_place() {
    let mut toy = Toy::default();
    let mut function = toy.add("function");
    toy.global("handler", function);
    for index in 0..5 {
        let (inner, tensor) = (toy.add("function"), toy.tensor(index));
        toy.link(function, inner, Reference::Indirect, Link::Closure("inner".into()));
        toy.link(inner, tensor, Reference::Indirect, Link::Closure("weights".into()));
        function = inner;
    }
    assert_eq!(toy.summary(), ["handler.<closure>.inner.<closure>.weights 5 MiB"]);
}

#[test]
fn a_block_is_visible_as_far_as_anyone_has_a_view_of_it() {
    let mut heap = Toy::default();
    for name in ["left", "right"] {
        let half = heap.tensor(4096);
        heap.thing(half).description.data.as_mut().unwrap().visible = MIB / 2;
        heap.global(name, half);
    }
    let with_block = heap.survey().into_iter().find(|holding| !holding.blocks.is_empty()).unwrap();
    assert_eq!(with_block.visible_bytes, MIB);
}

#[test]
fn the_object_of_a_views_base_does_not_make_it_visible() {
    let mut heap = Toy::default();
    let (view, base) = (heap.tensor(4096), heap.tensor(4096));
    heap.thing(view).description.data.as_mut().unwrap().visible = MIB / 8;
    heap.global("view", view);
    heap.global("whole", base);
    let with_block = heap.survey().into_iter().find(|holding| !holding.blocks.is_empty()).unwrap();
    assert_eq!(with_block.visible_bytes, MIB / 8);
}
