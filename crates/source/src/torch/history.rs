//! Where a value's autograd history goes: to a backward pass, or out of sight.

use whyoom_knowledge::api;

use crate::syntax::{Kind, Node, Role};

impl<'a> Node<'a> {
    /// Whether a backward pass may need the history of what is in this variable or container.
    pub fn feeds_backward(self) -> bool {
        self.history_goes_to(|node| {
            node.is_backward()
                || node.is(Kind::Return)
                    && node.function().is_some_and(|def| {
                        api::RETURNS_LOSS.contains(&def.name()) && def.callers().is_empty()
                    })
        })
    }

    /// Whether what is in this variable or container leaves the code in sight with its history.
    pub fn escapes(self) -> bool {
        self.outermost().may_be_read_by_name() || self.history_goes_to(Node::takes_history_out_of_sight)
    }

    /// Whether this use of a value hands its history to code that cannot be followed, or asks about it.
    pub fn takes_history_out_of_sight(self) -> bool {
        let may_train = |call: Node<'a>| {
            let imported = call.receiver().is_none() && call.dotted().is_some_and(|name| name.contains('.'));
            let suggestive = api::TRAINING_WORDS.iter().any(|word| call.name().contains(word));
            (imported || suggestive) && !call.comes_from(&["torch", "numpy"]) && call.targets().is_empty()
        };
        match self.kind() {
            Kind::Return | Kind::Yield => self.function().is_some_and(Node::has_unseen_callers),
            Kind::Call => may_train(self) || self.calls_unknown_function() || self.name() == "setattr",
            Kind::Attribute => {
                api::ABOUT_GRADIENTS.contains(&self.name()) || self.is_written() && self.may_be_read_by_name()
            }
            Kind::Lambda => true,
            _ => false,
        }
    }

    /// Whether this is an attribute of a class that has `getattr(self, "loss_" + name)` or the like.
    fn may_be_read_by_name(self) -> bool {
        let looks_up = |call: &Node| {
            call.positional(0).is_some_and(Node::is_self)
                && call.positional(1).is_some_and(|name| !name.is(Kind::Text) || name.name() == self.name())
        };
        let classes = self.class().filter(|_| self.is_own_attribute()).map(Node::related_classes);
        classes.into_iter().flatten().any(|class| class.calls(&["getattr"]).iter().any(looks_up))
    }

    /// Whether this function is never called here, or is also handed to other code to call.
    pub fn has_unseen_callers(self) -> bool {
        let mut mentions = self
            .project
            .named(Kind::Name, self.name())
            .chain(self.project.named(Kind::Attribute, self.name()));
        self.callers().is_empty()
            || self.all(Role::Decorator).any(|it| !it.is_plain_decorator())
            || mentions
                .any(|it| it.role() != Role::Callee && !it.is_written() && it.functions().contains(&self))
    }

    /// Whether this calls a variable or an entry that is neither a model, a loss nor any function in sight.
    pub fn calls_unknown_function(self) -> bool {
        let is_variable =
            |it: Node| !it.is(Kind::Attribute) && it.dotted().is_none() && it.definition().is_none();
        self.callee().is_some_and(is_variable)
            && self.targets().is_empty()
            && !self.is_forward_pass()
            && !self.is_loss_function()
    }

    /// Whether what is in this variable or container is given, with its history, to a method that is not in sight.
    pub fn is_handed_on(self) -> bool {
        self.history_goes_to(|node| {
            node.passed_to().is_some_and(|call| {
                call.receiver().is_some()
                    && !node.ends_history()
                    && !call.is_call(&["append", "extend", "format"])
                    && !call.comes_from(&["torch", "numpy"])
                    && call.targets().is_empty()
            })
        })
    }

    /// Whether a backward pass may use this expression's history. None wants that of a running statistic that
    /// is read in evaluation.
    pub fn may_lead_to_backward(self) -> bool {
        (!self.ends_history() || self.name() == "backward")
            && !(self.is_own_attribute() && self.is_for_evaluation_mode())
    }

    /// Whether a module runs this only when it is not training.
    fn is_for_evaluation_mode(self) -> bool {
        self.upwards().any(|node| {
            let test = node.parent().filter(|it| it.is(Kind::If)).and_then(|it| it.child(Role::Test));
            matches!(
                (test.map(Node::text), node.role()),
                (Some("self.training"), Role::Else) | (Some("not self.training"), Role::Body)
            )
        })
    }

    fn history_goes_to(self, test: impl Fn(Node<'a>) -> bool) -> bool {
        let place = self.outermost();
        let mut reads = place.reads();
        // Another object's attribute may be read under another name for that object.
        if place.is(Kind::Attribute) && !place.is_own_attribute() {
            reads.extend(self.project.named(Kind::Attribute, place.name()).filter(|it| !it.is_written()));
        }

        let is_switched_off = |node: Node<'a>| {
            let is_block = |block: Node| block.is(Kind::With) && block.calls(&["enable_grad"]).is_empty();
            let mut managers = node.ancestors().filter(|it| is_block(*it)).flat_map(|it| it.all(Role::Part));
            node.is_forward_pass()
                && managers.any(|it| it.value().is_some_and(|it| it.is_call(api::NO_GRADIENTS)))
        };
        let passes = |node: Node<'a>| node.may_lead_to_backward() && !is_switched_off(node);
        reads.into_iter().any(|read| read.dependents(passes).into_iter().any(&test))
    }
}
