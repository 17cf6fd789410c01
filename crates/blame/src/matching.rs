//! Finds the statement that stores into a holder.
//!
//! If the store was seen, it is that statement. Otherwise the candidates are the statements that can
//! have run and that store at some point of the holder's path, and [`choose`] lists the rules that
//! decide among them. If they leave more than one, there is no answer.

use whyoom_source::{How, Kind, Node, Role, Step, Store};

use crate::holder::{Holder, Identity, Object, Reference, paths};
use crate::seen::{Provenance, Seen};
use crate::shortlist::Shortlist;
use crate::values::narrowed;

/// A store that puts one of a holder's objects in place.
#[derive(Clone)]
pub(crate) struct Match<'a, 'h> {
    pub store: Store<'a>,
    pub holder: &'h Holder<'a>,
    /// That object's position on the path.
    pub at: usize,
    pub identity: Identity,
    /// Whether this is a call that hands the value to something else, which does the storing.
    pub indirect: bool,
}

impl<'a, 'h> Match<'a, 'h> {
    /// A store that is known by other means than its place, and so taken to make the holder grow.
    fn assumed(store: Store<'a>, holder: &'h Holder<'a>, indirect: bool) -> Self {
        Match { store, holder, at: holder.grows_at(), identity: Identity::Unrelated, indirect }
    }

    /// The objects after the stored one.
    pub fn rest(&self) -> &'h [Object<'a>] {
        &self.holder.objects[self.at + 1..]
    }

    /// The type of the object that is changed, if the run gave it.
    pub fn container_type(&self) -> &'a str {
        self.at.checked_sub(1).map_or("", |before| self.holder.objects[before].type_name)
    }

    /// Whether that object is itself one of many in a container.
    pub fn is_in_record(&self) -> bool {
        self.holder.first_many().is_some_and(|many| many < self.at)
            && self.holder.objects[self.at].via != Reference::Item
    }

    /// The container, as the statement writes it; as the run names it, if the statement does not.
    pub fn container(&self) -> String {
        let is_elsewhere = self.indirect && self.identity == Identity::Unrelated;
        let named = self.holder.container_name().filter(|_| is_elsewhere);
        named.map_or_else(|| self.store.place.outermost().excerpt(), String::from)
    }

    /// Whether steps add to the first large container on the path here, or to a linked list, without limit.
    fn grows_outermost(&self, seen: &Seen<'a>) -> bool {
        let store = &self.store;
        let grows = match store.how {
            How::Set => self.at < self.holder.grows_at() && !store.place.feedback().is_empty(),
            How::Add | How::Merge => self.holder.first_many() == Some(self.at) && !store.place.is_bounded(),
        };
        !self.indirect && grows && (store.how == How::Set || seen.is_stepped(store.site))
    }

    /// Whether a store of this kind can have put the object in place.
    fn is_possible(&self) -> bool {
        let (store, holder, at) = (&self.store, self.holder, self.at);
        let grows_at = holder.grows_at();
        if self.indirect {
            let is_inside = |next: &Object| matches!(next.via, Reference::Attribute(_) | Reference::Hidden);
            return self.rest().first().is_some_and(is_inside) && at < grows_at && store.site.repeats();
        }
        // A variable that a kept traceback or closure holds is bound as any other is.
        let in_traceback =
            holder.objects[..=at].iter().any(|it| it.via == Reference::Attribute("__traceback__"));
        let binds_kept_variable = at > grows_at && store.target().is_some_and(|target| target.is(Kind::Name));
        let constructs_item = store.place.is_own_attribute()
            && store.site.scope().name() == "__init__"
            && at > grows_at
            && holder.first_many().is_some();
        let builds = store.value.is(Kind::Comprehension) || store.value.is_call(&["list", "tuple"]);
        let only_names_container = at < grows_at
            && store.how == How::Set
            && !builds
            && store.target().is_none_or(|target| target.feedback().is_empty());
        let (inner, unexplained) = narrowed(store.value, self.rest());
        let lacks_the_key = matches!(inner.kind(), Kind::Dict | Kind::Tuple)
            && inner == store.value
            && store.how != How::Merge
            && unexplained.first().is_some_and(|next| matches!(next.via, Reference::Key(_)));
        let holds_data =
            holder.objects.last().is_some_and(|last| matches!(last.type_name, "Tensor" | "ndarray"));
        !(in_traceback
            || binds_kept_variable
            || constructs_item
            || only_names_container
            || lacks_the_key
            || holds_data && inner.is_scalar())
    }
}

/// The statement that stores into the holder.
pub(crate) fn find<'a, 'h>(seen: &Seen<'a>, holder: &'h Holder<'a>) -> Option<Match<'a, 'h>> {
    let found = candidates(seen, holder);
    match seen.store() {
        Some(statement) => keeper(statement, &found).or_else(|| observed(seen, holder, statement, found)),
        None if found.is_empty() => sole_collector(seen, holder),
        None => choose(seen, found),
    }
}

/// Where a library's call was seen to fill one of many kept objects, as `step` fills an optimizer: the one store that
/// keeps them.
fn keeper<'a, 'h>(statement: Node<'a>, found: &[Match<'a, 'h>]) -> Option<Match<'a, 'h>> {
    let is_own = |it: &Match| !it.indirect && it.store.site.statement() == statement;
    let has_inner_container = |it: &Match| it.rest().iter().any(|object| object.via == Reference::Item);
    let keeps = |it: &&Match<'a, 'h>| {
        !it.indirect
            && it.store.how == How::Add
            && it.identity == Identity::Same
            && it.holder.first_many() == Some(it.at)
            && it.rest().first().is_some_and(|next| matches!(next.via, Reference::Attribute(_)))
            && has_inner_container(it)
            && it.store.site.call_chain().iter().any(|call| call.loops().any(|each| each.runs(statement)))
    };
    Shortlist::of(found.iter().filter(keeps).cloned()).sole().filter(|_| !found.iter().any(is_own))
}

/// The stores that can have run, at any point of the holder's path.
pub(crate) fn candidates<'a, 'h>(seen: &Seen<'a>, holder: &'h Holder<'a>) -> Vec<Match<'a, 'h>> {
    let own = seen.project.stores().filter(|store| !store.value.is_blank() && !is_own_method(store.site));
    let own = own.chain(seen.project.nodes().filter_map(as_callback)).map(|store| (store, false));
    let handed = seen.project.nodes().filter_map(as_handover).map(|store| (store, true));
    let placed = own.chain(handed).filter_map(|(store, indirect)| {
        let paths = paths(&store);
        let placings = (0..holder.objects.len()).filter_map(|at| {
            Some(Match { store: store.clone(), holder, at, identity: holder.identity(&paths, at)?, indirect })
        });
        placings.filter(Match::is_possible).max_by_key(|found| (found.identity, found.at))
    });
    placed.collect()
}

/// Applies the rules, each to those that the ones before have left.
pub(crate) fn choose<'a, 'h>(seen: &Seen<'a>, found: Vec<Match<'a, 'h>>) -> Option<Match<'a, 'h>> {
    let direct = found.iter().filter(|found| !found.indirect).count();
    let is_unique = direct == 1 || found.len() == 1;
    let mut best = Shortlist::of(found)
        // Growth needs a statement that runs again and again.
        .prefer(|found| found.store.site.repeats() || found.store.value.is_adder_callback())
        // What keeps an object matters more than what is put into it.
        .prefer(|found| found.grows_outermost(seen))
        // The program's own store into what grows is a better answer than a call that leads to it.
        .prefer(|found| !found.indirect && found.at >= found.holder.grows_at())
        .prefer(|found| seen.is_stepped(found.store.site))
        .prefer(|found| !found.indirect)
        .prefer_most(|found| seen.provenance(found.store.value))
        .prefer_most(|found| found.identity)
        // The value is written out, and has the rest of the path in it.
        .prefer(|found| narrowed(found.store.value, found.rest()).1.is_empty())
        .prefer_most(|found| found.at)
        .into_vec();
    best.dedup_by_key(|found| found.store.site.statement());
    // A name alone is enough only if nothing else bears it, or if the value is what was allocated.
    Shortlist::of(best).sole().filter(|found| {
        found.identity == Identity::Same
            || is_unique
            || seen.provenance(found.store.value) > Provenance::Unknown
    })
}

/// What the statement that was seen to store does.
pub(crate) fn observed<'a, 'h>(
    seen: &Seen<'a>,
    holder: &'h Holder<'a>,
    statement: Node<'a>,
    mut found: Vec<Match<'a, 'h>>,
) -> Option<Match<'a, 'h>> {
    found.retain(|found| found.store.site.statement() == statement);
    let is_placed = !found.is_empty();
    let parts = || statement.walk().filter(|node| node.statement() == statement && !is_placed);
    // Any statement binds a variable or two; only the holder's own would have been placed.
    let adds = |store: &Store| store.how != How::Set || !store.place.is(Kind::Name);
    found.extend(
        parts().flat_map(Node::stores).filter(adds).map(|store| Match::assumed(store, holder, false)),
    );
    found.extend(parts().filter_map(as_filling).map(|store| Match::assumed(store, holder, false)));
    found.extend(parts().filter_map(as_handover).map(|store| Match::assumed(store, holder, true)));
    let bare = Store { site: statement, how: How::Add, place: statement, step: None, value: statement };
    let best = Shortlist::of(found)
        .prefer(|found| !found.indirect)
        .prefer_most(|found| seen.provenance(found.store.value));
    best.any().or(Some(Match::assumed(bare, holder, true)))
}

/// For a container that the source has no name for: the one place that collects what was allocated,
/// or else the one call that hands it to a library.
pub(crate) fn sole_collector<'a, 'h>(seen: &Seen<'a>, holder: &'h Holder<'a>) -> Option<Match<'a, 'h>> {
    let named = holder.objects[..=holder.grows_at()].iter().rfind(|object| object.via.name().is_some());
    if named.is_some_and(|container| !container.bindings.is_empty()) {
        return None;
    }
    let is_allocated = |value: Node<'a>| seen.provenance(value) == Provenance::Allocated;
    let collects =
        |store: &Store<'a>| store.how != How::Set && store.site.repeats() && !store.place.is_bounded();
    let in_step = |node: &Node<'a>| seen.step_loop.is_none_or(|step| step.contains(*node));
    let filling = seen.project.nodes().filter(in_step).filter_map(as_filling);
    let own = seen.project.stores().filter(collects).chain(filling);
    let own: Vec<_> = own.filter(|store| named.is_none() && is_allocated(store.value)).collect();
    if !own.is_empty() {
        return Shortlist::of(own).sole().map(|store| Match::assumed(store, holder, false));
    }
    let to_library = |call: &Node<'a>| {
        let is_builtin = call.receiver().is_none() && call.dotted().is_some_and(|name| !name.contains('.'));
        call.is(Kind::Call)
            && call.targets().is_empty()
            && !is_builtin
            && !call.comes_from(&["torch"])
            && seen.is_stepped(*call)
    };
    let calls = seen.project.every(Kind::Effect).filter_map(Node::value).filter(to_library);
    let handed = calls.filter(|call| call.arguments().any(is_allocated)).filter_map(as_handover);
    Shortlist::of(handed).sole().map(|store| Match::assumed(store, holder, true))
}

fn is_own_method(site: Node<'_>) -> bool {
    let has_it = |object: Node| object.classes().iter().any(|class| class.method(site.name()).is_some());
    if site.is(Kind::Call) { site.receiver().is_some_and(has_it) } else { !site.targets().is_empty() }
}

/// A call that hands something to an object, which may keep it.
fn as_handover(call: Node<'_>) -> Option<Store<'_>> {
    let value = call.is(Kind::Call).then(|| call.arguments().find(|value| !value.is_blank()))??;
    let is_object = |callee: &Node| !callee.is(Kind::Attribute) || callee.identities().len() > 1;
    let place = call.callee().filter(is_object).or(call.receiver())?;
    Some(Store { site: call, how: How::Add, place, step: None, value })
}

/// `subscribe(scores.append)`, which stores whatever the callback is given.
fn as_callback(method: Node<'_>) -> Option<Store<'_>> {
    let site = method.is_adder_callback().then(|| method.passed_to())??;
    Some(Store { site, how: How::Add, place: method.value()?, step: Some(Step::Item), value: method })
}

/// A comprehension, or a generator that is consumed on the spot.
fn as_filling(site: Node<'_>) -> Option<Store<'_>> {
    let is_consumed = || site.passed_to().is_some_and(|call| call.is_call(&["sum", "list", "tuple"]));
    let value = (site.is(Kind::Comprehension) || site.is(Kind::Generator) && is_consumed())
        .then(|| site.child(Role::Value))??;
    Some(Store { site, how: How::Add, place: site, step: Some(Step::Item), value })
}
