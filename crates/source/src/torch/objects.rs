//! Recognises PyTorch's objects: modules, datasets, loaders, hooks, devices and views.

use whyoom_knowledge::api::{self, CONCATENATORS, HOOK_REGISTRARS, MODULE_METHODS, SHARES_STORAGE};

use crate::model::{Origin, Part, closure};
use crate::syntax::{Kind, Node, Project, Role};

impl Project {
    pub fn loaders(&self) -> Vec<Node<'_>> {
        self.calls_of(&["DataLoader"])
    }

    /// Whether any file has this text, which is quicker to ask than anything about its code.
    pub fn mentions(&self, text: &'static str) -> bool {
        self.modules().any(|module| module.cached_flag(text, || module.text().contains(text)))
    }

    /// False where nothing can be a loader, which spares most files the search.
    pub fn mentions_loaders(&self) -> bool {
        self.mentions("oader")
    }
}

impl<'a> Node<'a> {
    /// Whether this class is an `nn.Module`. A base class from another file cannot be seen, but `forward` tells.
    pub fn is_module_class(self) -> bool {
        let has_forward = || self.related_classes().iter().any(|class| class.method("forward").is_some());
        self.inherits(api::is_module_base)
            || self.uses_torch()
                && self.inherits(|base| base.contains('.') && !base.starts_with("abc."))
                && has_forward()
                && !self.is_autograd_function()
    }

    /// Whether this node's file imports PyTorch, or a framework on top of it.
    pub fn uses_torch(self) -> bool {
        let module = self.module();
        module.cached_flag("uses torch", || {
            module
                .walk()
                .filter(|node| node.is(Kind::Import))
                .filter_map(Node::imported)
                .any(api::is_torch_package)
        })
    }

    pub fn is_autograd_function(self) -> bool {
        self.inherits(|base| base.starts_with("torch.autograd.") && base.ends_with("Function"))
    }

    pub fn is_dataset_class(self) -> bool {
        let given_to_loader =
            |loader: &Node<'a>| loader.argument(0, "dataset").is_some_and(|n| n.classes().contains(&self));
        self.inherits(api::is_dataset_base) || self.project.loaders().iter().any(given_to_loader)
    }

    /// Whether this is the method by which a dataset makes samples.
    pub fn makes_samples(self) -> bool {
        self.is(Kind::Def)
            && api::SAMPLE_METHODS.contains(&self.name())
            && self
                .class()
                .is_some_and(|class| class.related_classes().into_iter().any(Node::is_dataset_class))
    }

    /// Whether a dataset may run this to make a sample.
    pub fn runs_for_samples(self) -> bool {
        self.call_chain().iter().any(|node| node.function().is_some_and(Node::makes_samples))
    }

    /// Whether this expression is an `nn.Module` with weights, judged by how it is made or used.
    pub fn is_model(self) -> bool {
        let shows = |node: Node<'a>| match node.kind() {
            Kind::Call => {
                let layer = node.comes_from(&["torch.nn"]) && node.name().starts_with(char::is_uppercase);
                layer && !node.name().ends_with("Loss") && node.arguments().next().is_some()
                    || node.comes_from(&["torchvision.models"])
                    || node.copied_from().is_some_and(Node::is_model)
                    || node.loads_for_evaluation()
                    || node.is_call(&["create_model"]) && node.comes_from(&["timm"])
                    || node.is_call(&["from_pretrained"])
                        && node.receiver().is_some_and(|n| api::is_pretrained_model(n.name()))
            }
            Kind::Param
                if node
                    .child(Role::Annotation)
                    .is_some_and(|n| n.dotted().as_deref() == Some("torch.nn.Module")) =>
            {
                true
            }
            _ => {
                node.is_written()
                    && node
                        .reads()
                        .iter()
                        .any(|n| n.method_call().is_some_and(|call| call.is_call(MODULE_METHODS)))
            }
        };
        let has_weights = |class: &Node<'a>| class.is_module_class() && !class.name().contains("Loss");
        self.cached_flag("is model", || {
            self.classes().iter().any(has_weights) || self.identities().into_iter().any(shows)
        })
    }

    /// Whether this model is in evaluation mode from the start, in a program that takes no gradient.
    pub fn is_only_evaluated(self) -> bool {
        let is_switched = |node: Node<'a>| {
            node.is_call(&["eval"])
                || node.loads_for_evaluation()
                || node.is_call(&["from_pretrained"]) && node.comes_from(&["transformers"])
                || node.is_written()
                    && node
                        .reads()
                        .iter()
                        .any(|it| it.method_call().is_some_and(|call| call.is_call(&["eval"])))
        };
        let has = |name: &&str| self.project.modules().any(|module| module.find(name).next().is_some());
        ![api::BACKWARD, api::ABOUT_GRADIENTS, api::ABOUT_TRAINING].concat().iter().any(has)
            && self.identities().into_iter().any(is_switched)
    }

    fn loads_for_evaluation(self) -> bool {
        self.is(Kind::Call) && self.dotted().is_some_and(|it| api::MADE_FOR_EVALUATION.contains(&it.as_str()))
    }

    /// Whether iterating over this expression draws batches from a `DataLoader`.
    pub fn is_loader(self) -> bool {
        // An item of a loader is a batch.
        let is_whole = |origin: &Origin| !origin.parts.contains(&Part::Item);
        let sources = closure(Origin::whole(self), |origin| {
            let node = origin.node;
            let mut next = origin.sources();
            if node.is(Kind::Call) && !node.is_call(&["range", "len"]) && is_whole(origin) {
                next.extend(node.arguments().map(Origin::whole));
            }
            if node.is(Kind::Pair) || node.is(Kind::Dict) && origin.parts == [Part::Item] {
                next.extend(node.all(Role::Value).map(Origin::whole));
            }
            next
        });
        sources.into_iter().filter(is_whole).any(|origin| match origin.node.kind() {
            // A factory that is not in sight is known by its name, as a variable is.
            Kind::Call => {
                let name = origin.node.true_name();
                let words = name.to_lowercase();
                let is_partial = |it: &Node| {
                    it.is_call(&["partial"])
                        && it.positional(0).is_some_and(|it| it.name().ends_with("DataLoader"))
                };
                name.ends_with("DataLoader")
                    || origin.node.callee().is_some_and(|it| it.identities().iter().any(is_partial))
                    || origin
                        .node
                        .classes()
                        .iter()
                        .any(|it| it.inherits(|base| base.ends_with(".DataLoader")))
                    || origin.node.targets().is_empty()
                        && words.split('_').any(|word| matches!(word, "loader" | "dataloader"))
                        && words.contains('_')
            }
            Kind::Name | Kind::Attribute | Kind::Param => {
                origin.node.name().to_lowercase().ends_with("loader")
            }
            _ => false,
        })
    }

    /// The calls that register this function as a hook.
    pub fn registrations(self) -> Vec<Node<'a>> {
        let registers = |call: &Node<'a>| call.arguments().any(|hook| hook.functions().contains(&self));
        self.project.calls(HOOK_REGISTRARS).into_iter().filter(registers).collect()
    }

    /// Whether this expression, used as a device, may be a GPU.
    pub fn names_gpu(self) -> bool {
        self.dependencies().into_iter().any(|node| {
            // A number is a card's.
            let is_index = |it: Node| {
                it.text().parse::<u8>().is_ok() || it.name().ends_with("rank") || it.name() == "gpu"
            };
            matches!(node.kind(), Kind::Text | Kind::Format)
                && node.text().trim_start_matches('f').get(1..5) == Some("cuda")
                || node.is_call(&["device"])
                    && node.comes_from(&["torch"])
                    && node.positional(0).is_some_and(is_index)
        })
    }

    /// Whether this call reads a checkpoint.
    pub fn loads_checkpoint(self) -> bool {
        self.is(Kind::Call) && self.dotted().is_some_and(|dotted| api::loads_checkpoint(&dotted))
    }

    /// Whether running this node draws from a generator of random numbers that it does not seed itself.
    pub fn is_random(self) -> bool {
        let calls = |names| self.reach().into_iter().flat_map(move |code| code.calls(names));
        let is_seeded = |draw: Node| {
            let made = draw.keyword("generator").map(Node::identities).unwrap_or_default();
            made.iter().any(|it| {
                it.is_call(api::SEEDS)
                    && it.scope() == draw.scope()
                    && it.scope().is(Kind::Def)
                    && draw.loops().all(|each| each.contains(*it))
            })
        };
        !calls(api::RANDOM).all(is_seeded) && calls(api::SEEDS).next().is_none()
    }

    /// Whether this call is known to do nothing but give a result.
    pub fn is_pure(self) -> bool {
        let known = [api::GIVES_SCALAR, api::GIVES_TENSOR, api::SHARES_STORAGE, api::COPIES];
        known.iter().any(|names| self.is_call(names)) && self.targets().is_empty()
    }

    /// Whether this call joins tensors or arrays into a new one.
    pub fn is_concatenation(self) -> bool {
        self.is(Kind::Call)
            && CONCATENATORS.contains(&self.true_name().as_str())
            && self.comes_from(&["torch", "numpy"])
    }

    /// The subscript of which this expression is a view, looking through variables and such
    /// methods as `.detach()`.
    pub fn viewed(self) -> Option<Node<'a>> {
        let chain = closure(self, |node| match node.kind() {
            Kind::Call if SHARES_STORAGE.contains(&node.name()) => Vec::from_iter(node.receiver()),
            Kind::Name => {
                let sources = Origin::whole(*node).sources();
                if sources.len() == 1 && sources[0].parts.is_empty() {
                    vec![sources[0].node]
                } else {
                    Vec::new()
                }
            }
            _ => Vec::new(),
        });
        chain.last().copied().filter(|node| node.is(Kind::Subscript))
    }

    /// Whether this expression is a NumPy array rather than a tensor.
    pub fn is_array(self) -> bool {
        let chain = closure(self, |node| match node.kind() {
            Kind::Subscript => Vec::from_iter(node.value()),
            Kind::Call if SHARES_STORAGE.contains(&node.name()) => Vec::from_iter(node.receiver()),
            _ => node.identities(),
        });
        chain
            .into_iter()
            .any(|node| node.is_call(&["numpy"]) || node.is(Kind::Call) && node.comes_from(&["numpy"]))
    }
}
