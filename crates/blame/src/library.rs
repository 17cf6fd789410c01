//! Containers that no statement of the program fills: `itertools.cycle` and `tee`, function caches, figures,
//! exit handlers, loggers, timers and hook tables. The culprit is the line that sets them up.

use whyoom_evidence::{Registry, Root};
use whyoom_knowledge::api::{HOOK_REGISTRARS, REGISTRATIONS};
use whyoom_rules::rules::{cached_method, cycled_loader, figure_not_closed, hook_in_loop};
use whyoom_source::{Edit, How, Kind, Node, Role, Store};

use crate::advice::{Advice, Culprit};
use crate::holder::{Holder, Object, Reference};
use crate::seen::Seen;
use crate::shortlist::Shortlist;
use crate::{matching, sight};

pub(crate) fn culprit<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let in_matplotlib =
        matches!(&holder.path.root, Root::Global { module, .. } if module.starts_with("matplotlib"));
    if holder.passes_through("itertools.cycle") {
        cycled(seen, holder)
    } else if holder.passes_through("itertools._tee") {
        let calls = seen
            .project
            .calls_of(&["tee"])
            .into_iter()
            .filter(|it| it.comes_from(&["itertools"]) && it.may_run());
        Some(Culprit::new(Shortlist::of(calls).sole()?, Advice::ReadTeeTogether, None))
    } else if holder.passes_through("_lru_cache_wrapper") {
        function_cache(seen, holder)
    } else if in_matplotlib || holder.passes_through("FigureManagerBase") || holder.passes_through("Gcf") {
        open_figure(seen)
    } else {
        cached_property(seen, holder)
            .or_else(|| exit_handler(seen, holder))
            .or_else(|| signal_handler(seen, holder))
            .or_else(|| registered(seen, holder))
            .or_else(|| mock(holder))
            .or_else(|| parameter_groups(seen, holder))
            .or_else(|| hook(seen, holder))
    }
}

fn is_on_path(holder: &Holder<'_>, name: &str) -> bool {
    holder.objects.iter().any(|object| object.via.name() == Some(name))
}

fn cycled<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let bindings = holder.objects.iter().flat_map(|object| &object.bindings);
    let bound: Vec<_> = bindings.flat_map(|binding| binding.dependencies()).collect();
    let call = Shortlist::of(cycled_loader::cycles(seen.project))
        .prefer(|call| bound.contains(call))
        .prefer(|call| call.positional(0).is_some_and(Node::is_loader))
        .prefer(|call| call.dependencies().iter().any(|node| seen.allocates_in(*node)))
        .sole()?;
    Some(Culprit::of_rule(cycled_loader::finding(call), Advice::RestartLoader))
}

pub(crate) fn function_cache<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let is_named = |cache: &Node| is_on_path(holder, cache.statement().name());
    let allocates = |cache: &Node<'a>| seen.allocates_in(cache.statement());
    let caches = cached_method::caches(seen.project).into_iter().filter(|it| is_named(it) || allocates(it));
    let is_root =
        |cache: &Node<'a>| holder.objects[0].bindings.iter().any(|binding| binding.contains(*cache));
    let cache = Shortlist::of(caches).prefer(is_named).prefer(is_root).prefer(allocates).sole()?;
    let function = cache.statement();
    let mut culprit = Culprit::of_rule(
        cached_method::finding(cache),
        Advice::RemoveFunctionCache { function: function.name().into() },
    );
    culprit.edits = culprit.edits.filter(|_| !function.is_random());
    Some(culprit)
}

fn cached_property<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let filled = holder.objects.windows(2).skip(holder.grows_at().saturating_sub(1)).flat_map(|pair| {
        let name = if let Reference::Attribute(name) = pair[1].via { name } else { "" };
        let of_owner = |def: &Node| {
            def.scope().related_classes().iter().any(|it| [it.name(), ""].contains(&pair[0].type_name))
        };
        seen.project
            .named(Kind::Def, name)
            .filter(|def| def.is_decorated(&["cached_property"]))
            .filter(of_owner)
            .collect::<Vec<_>>()
    });
    let def = Shortlist::of(filled).sole()?;
    // Objects that the steps go on making are the leak themselves, whatever they cache.
    if matching::choose(seen, matching::candidates(seen, holder))
        .is_some_and(|it| !it.indirect && seen.is_in_step(it.store.site))
    {
        return None;
    }
    let decorator = def.all(Role::Decorator).find(|node| node.true_name() == "cached_property")?;
    let edits = (!def.is_random()).then(|| vec![decorator.replaced("property")]);
    Some(Culprit::new(decorator, Advice::UncacheProperty { property: def.name().into() }, edits))
}

/// Every figure that is made again and again and not closed is a right answer.
pub(crate) fn open_figure<'a>(seen: &Seen<'a>) -> Option<Culprit<'a>> {
    let figures = figure_not_closed::figures(seen.project).into_iter().filter(|call| call.repeats());
    let call = Shortlist::of(figures)
        .prefer(|call| call.scope().calls(&["close"]).is_empty())
        .prefer(|call| seen.saw(*call))
        .prefer(|call| seen.is_in_step(*call))
        .any()?;
    // A closed figure is a reference cycle, and Python may let dozens pile up before it collects them.
    let edits = call.importing("gc").and_then(|(gc, mut edits)| {
        edits.push(figure_not_closed::closing(call, &format!("\n{gc}.collect()"))?);
        Some(edits)
    });
    Some(Culprit::new(call, Advice::CloseFigure, edits))
}

/// The last `plt.close` after the line that drew. A figure that a variable still has goes at the next collection.
pub(crate) fn closed_figure<'a>(seen: &Seen<'a>) -> Option<Culprit<'a>> {
    let closing = |line: &Node<'a>| {
        let closes = line.scope().calls(&["close"]).into_iter();
        closes
            .filter(|it| it.comes_from(&["matplotlib"]) && it.scope() == line.scope() && line.precedes(*it))
            .max()
    };
    let call = seen.allocating.first()?.iter().find_map(closing)?;
    // A figure with little in it, or a view of its canvas, is too small for a census to name its holder.
    let figures = figure_not_closed::figures(seen.project);
    let lasts = |store: &Store| store.how != How::Set || !store.place.is(Kind::Name);
    let is_of_figure = |store: Store<'a>| store.value.dependencies().iter().any(|it| figures.contains(it));
    let collects =
        seen.project.calls_of(&["collect"]).iter().any(|it| it.comes_from(&["gc"]) && it.repeats());
    let made_here = figures.iter().filter(|it| it.scope() == call.scope()).count();
    let closes_all = call.positional(0).is_some_and(|it| it.is(Kind::Text) && it.name() == "all")
        || call.scope().calls(&["close"]).len() >= made_here;
    if collects || !closes_all || seen.project.stores().filter(lasts).any(is_of_figure) {
        return None;
    }
    let edits = call.importing("gc").and_then(|(gc, mut edits)| {
        edits.push(call.statement().followed_by(&format!("{gc}.collect()"))?);
        Some(edits)
    });
    Some(Culprit::new(call, Advice::CollectFigures, edits))
}

/// A method or closure that is registered with `atexit` for every new object.
fn exit_handler<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    // Older recordings have no name for this root.
    if !matches!(holder.path.root, Root::Registered(Registry::AtExit) | Root::Unnamed { .. }) {
        return None;
    }
    // Handlers of several classes share one path, and so one type's name. Their attributes tell too.
    let is_held = |class: &Node<'a>| {
        let is_of = |object: &Object<'a>, class: Node<'a>| {
            object.type_name == class.name() || object.bindings.iter().any(|it| class.contains(*it))
        };
        class.related_classes().into_iter().any(|class| holder.objects.iter().any(|it| is_of(it, class)))
    };
    let keeps_holder = |call: &Node<'a>| {
        call.arguments()
            .flat_map(Node::walk)
            .any(|node| node.is(Kind::Name) && node.classes().iter().any(is_held))
            || call.positional(0).is_some_and(|handler| {
                let mut closed_over = holder
                    .objects
                    .iter()
                    .filter(|it| matches!(it.via, Reference::Closure(_)))
                    .filter_map(|it| it.via.name());
                closed_over.any(|name| handler.functions().iter().any(|def| def.find(name).next().is_some()))
            })
    };
    let calls = seen.project.calls_of(&["register"]).into_iter().filter(|call| call.comes_from(&["atexit"]));
    let call = Shortlist::of(calls.filter(|call| seen.saw(*call) || call.repeats() && keeps_holder(call)))
        .prefer(|call| seen.saw(*call))
        .sole()?;
    let handler = call.positional(0)?;
    Some(Culprit::new(
        call,
        Advice::UnregisterExitHandler { handler: handler.excerpt() },
        unregister(handler),
    ))
}

/// Where the program calls the handler itself, it need not be called again at exit.
fn unregister(handler: Node<'_>) -> Option<Vec<Edit>> {
    let method = handler.class().filter(|_| handler.is_own_attribute())?.method(handler.name())?;
    method.callers().first()?;
    let (atexit, mut edits) = method.importing("atexit")?;
    let line = format!("{atexit}.unregister({}.{})", method.child(Role::Parameter)?.name(), method.name());
    let last = method.all(Role::Body).last()?;
    edits.push(if last.is(Kind::Return) { last.preceded_by(&line) } else { last.followed_by(&line) }?);
    Some(edits)
}

/// A handler that is installed again and again, and keeps the one that it replaces.
fn signal_handler<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    if holder.path.root != Root::Registered(Registry::Signal) {
        return None;
    }
    let gives_handler =
        |value: &Node| value.is_call(&["signal", "getsignal"]) && value.comes_from(&["signal"]);
    let mut bindings = holder.objects.iter().flat_map(|object| &object.bindings);
    let previous = bindings.find(|it| it.given().is_some_and(|from| gives_handler(&from.node)))?;
    let calls =
        previous.scope().calls(&["signal"]).into_iter().filter(|it| gives_handler(it) && it.repeats());
    let call = Shortlist::of(calls).prefer(|call| seen.saw(*call)).sole()?;
    let undo = format!("{}({}, {})", call.callee()?.text(), call.positional(0)?.text(), previous.text());
    Some(Culprit::new(call, Advice::RestoreSignalHandler { undo }, None))
}

/// The one registration, by a call or a decorator, whose handler may be the holder.
pub(crate) fn finished_handler<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let is_signal = holder.path.root == Root::Registered(Registry::Signal);
    let (dotted, name) =
        if is_signal { ("signal.signal", "signal") } else { ("atexit.register", "register") };
    let captured = holder
        .objects
        .iter()
        .find_map(|it| if let Reference::Closure(name) = it.via { Some(name) } else { None });
    let leads_there = |site: &Node<'a>| match captured {
        Some(name) => {
            let handlers =
                site.arguments().flat_map(Node::functions).chain(site.under(Kind::Def, Role::Decorator));
            handlers.flat_map(|def| def.find(name)).next().is_some()
        }
        None => site.arguments().flat_map(Node::walk).any(|it| it.is_model() || !it.classes().is_empty()),
    };
    let decorators = seen.project.named(Kind::Attribute, name).filter(|it| it.role() == Role::Decorator);
    let sites = seen.project.calls_of(&[name]).into_iter().chain(decorators);
    let site = Shortlist::of(sites.filter(|it| it.dotted().as_deref() == Some(dotted)).filter(leads_there))
        .sole()?;
    Some(Culprit::new(site, Advice::EndHandlerWithStage { is_signal }, None))
}

/// A logger's filter or handler, a timer or a finalizer that is made again and again, and keeps its object.
fn registered<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    REGISTRATIONS.iter().find_map(|&(attribute, registrar, undo)| {
        let at = holder
            .objects
            .iter()
            .position(|it| it.via == Reference::Attribute(attribute) && it.bindings.is_empty())?;
        // One handler that collects much is another fault.
        let are_many = holder.objects.iter().skip(at).take(2).any(|it| it.count >= holder.many_at(at));
        let calls =
            seen.project.calls(&[registrar]).into_iter().filter(|it| it.repeats() && it.targets().is_empty());
        let call = Shortlist::of(calls).prefer(|call| seen.saw(*call)).sole().filter(|_| are_many)?;
        Some(Culprit::new(call, Advice::Unregister { undo }, None))
    })
}

/// A mock keeps the arguments of every call.
fn mock<'a>(holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let at =
        holder.objects.iter().position(|it| it.via.name().is_some_and(|name| name.starts_with("_mock_")))?;
    let values = holder.objects[..at].last()?.bindings.iter().flat_map(|binding| binding.identities());
    let call =
        Shortlist::of(values.filter(|it| it.is(Kind::Call) && it.comes_from(&["unittest.mock", "mock"])))
            .sole()?;
    Some(Culprit::new(call, Advice::ResetMock, None))
}

/// An optimizer that is given new parameters again and again keeps them all, with their state.
fn parameter_groups<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let at = holder
        .objects
        .iter()
        .position(|it| matches!(it.via, Reference::Attribute("state" | "param_groups")))?;
    let name = holder.objects[..at].last()?.via.name().filter(|_| holder.grows_at() == at + 1)?;
    let calls = seen.project.calls(&["add_param_group"]).into_iter();
    let call =
        Shortlist::of(calls.filter(|it| it.repeats() && it.receiver().is_some_and(|it| it.name() == name)))
            .sole()?;
    Some(Culprit::new(call, Advice::NewOptimizer, None))
}

fn hook<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let table = holder.objects.iter().position(|object| object.via.is_hook_table())?;
    let grows = holder.grows_at() == table + 1;
    // The hooks of an object that is made for each epoch are few, and each goes on collecting.
    let are_several = holder.objects.get(table + 1)?.count > holder.objects[table].count;
    let owner = holder.objects[table..].iter().find(|it| it.via == Reference::Attribute("__self__"));
    let is_remade = |call: &Node<'a>| {
        let is_owners = call.class().zip(owner).is_some_and(|(class, owner)| class.name() == owner.type_name);
        are_several && is_owners && call.scope().name() == "__init__" && unhook_when_done(*call).is_some()
    };
    let call = Shortlist::of(
        seen.project
            .calls(HOOK_REGISTRARS)
            .into_iter()
            .filter(|call| call.repeats() && (grows || is_remade(call))),
    )
    .prefer(|call| seen.saw(*call))
    .prefer(|call| hook_in_loop::piles_up(*call))
    .prefer(|call| seen.is_in_step(*call))
    .prefer(|call| call.receiver().is_some_and(|owner| is_on_path(holder, owner.name())))
    .prefer(|call| {
        holder.objects.iter().any(|it| it.via.name().is_some_and(|table| is_table_of(*call, table)))
    })
    .sole()?;
    let culprit = Culprit::of_rule(hook_in_loop::finding(call), Advice::RemoveHook);
    Some(if call.scope().name() == "__init__" {
        Culprit { edits: unhook_when_done(call), ..culprit }
    } else {
        culprit
    })
}

/// A constructor's hooks, of an object that is made again and again: they go at the end of the block that makes it.
fn unhook_when_done(registration: Node<'_>) -> Option<Vec<Edit>> {
    let constructor = registration.under(Kind::Effect, Role::Value)?.function()?;
    let [made] = constructor.callers().into_iter().filter(|it| it.may_run()).collect::<Vec<_>>()[..] else {
        return None;
    };
    let statement = made.under(Kind::Assign, Role::Value).filter(|it| it.all(Role::Target).count() == 1)?;
    let variable = statement.child(Role::Target).filter(|it| it.is(Kind::Name) && it.bindings() == [*it])?;
    let reads = sight::reads_of_value(variable)?;
    let block = || statement.onwards().skip(1).filter(|it| it.role() == statement.role());
    let last = block().take_while(|it| !it.walk().any(|it| it.is(Kind::Jump))).last()?;
    let is_needed = |node: Node| node.is_forward_pass() || reads.contains(&node);
    if block().filter(|it| last.precedes(*it)).flat_map(Node::walk).any(is_needed) {
        return None;
    }
    let is_used_here = |read: &Node| {
        let is_member = read.role() == Role::Callee || read.under(Kind::Attribute, Role::Value).is_some();
        is_member && read.scope() == variable.scope() && block().any(|later| later.contains(*read))
    };
    // A hook that returns something changes the pass, and one that fills anything but its own object is of use later.
    let only_watches = |hook: &Node| {
        let is_own = |store: Store| {
            store.place.is(Kind::Name) && store.how == How::Set && store.site.is(Kind::Assign)
                || store.place.path().base.is_self()
        };
        let gives_nothing = hook.is(Kind::Def) && hook.results(Kind::Return).is_empty();
        gives_nothing
            && hook.class() == constructor.class()
            && hook.walk().flat_map(Node::stores).all(is_own)
            && !hook.walk().any(|it| it.is(Kind::Call) && it.name().ends_with('_'))
    };
    let given = registration.positional(0)?;
    let hooks: Vec<_> = match given.is(Kind::Call) {
        true => given
            .targets()
            .into_iter()
            .flat_map(|it| it.results(Kind::Return))
            .flat_map(Node::functions)
            .collect(),
        false => given.functions(),
    };
    let has_no_base = constructor.class()?.all(Role::Argument).next().is_none();
    if hooks.is_empty() || !hooks.iter().all(only_watches) || !reads.iter().all(is_used_here) || !has_no_base
    {
        return None;
    }
    let (handles, handle) = (registration.fresh_name("hook_handles"), last.fresh_name("handle"));
    let list = format!("{}.{handles}", constructor.child(Role::Parameter)?.name());
    let first = constructor.all(Role::Body).find(|it| it.contains(registration))?;
    let mut edits =
        last.finished_with(&format!("for {handle} in {}.{handles}:\n\t{handle}.remove()", variable.name()))?;
    // Its other hooks keep the object too.
    let all = constructor.calls(HOOK_REGISTRARS);
    edits.extend([
        first.preceded_by(&format!("{list} = []"))?,
        registration.wrapped(&format!("{list}.append")),
    ]);
    (all == [registration]).then_some(edits)
}

/// Whether `register_forward_hook`, say, adds to `_forward_hooks`.
fn is_table_of(registration: Node<'_>, table: &str) -> bool {
    table.strip_suffix('s').is_some_and(|kind| kind.ends_with("_hook") && registration.name().ends_with(kind))
}
