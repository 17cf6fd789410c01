//! Made-up programs of one function, given as the places at which they allocate.

use super::*;

#[derive(Default)]
struct Program {
    steps: Steps,
    serial: u32,
}

impl Program {
    fn add_loop(&mut self, parent: Option<LoopId>) -> Option<LoopId> {
        self.serial += 1;
        Some(self.steps.add_loop(LoopInfo {
            stack: StackId(self.serial),
            parent,
            user: true,
            ..LoopInfo::default()
        }))
    }

    fn place(&mut self, offset: u32, innermost: Option<LoopId>, activity: Option<Activity>) -> Rc<Place> {
        self.serial += 1;
        let levels = vec![Level {
            code: 1,
            expression: [offset as i32; 4],
            offset,
            generator: false,
            around: None,
            innermost,
        }];
        Rc::new(Place {
            serial: self.serial,
            identity: self.serial.into(),
            levels,
            innermost,
            activity,
            ..Place::default()
        })
    }

    fn run(&mut self, times: usize, places: &[&Rc<Place>]) {
        for place in places.iter().cycle().take(times * places.len()) {
            self.steps.observe(1, place, Sighting { model: 7, ..Sighting::default() });
        }
    }

    fn phases(&self) -> Vec<(PhaseKind, u64, u32)> {
        self.steps.phases().iter().map(|phase| (phase.kind, phase.steps, phase.passes)).collect()
    }
}

#[test]
fn training_and_validation_are_told_apart_and_start_up_is_dropped() {
    let mut program = Program::default();
    let (loading, epochs) = (program.add_loop(None), program.add_loop(None));
    let (train, validate) = (program.add_loop(epochs), program.add_loop(epochs));
    let load = [program.place(1, loading, None), program.place(2, loading, None)];
    let forward = program.place(10, train, Some(Activity::Forward));
    let backward = program.place(12, train, Some(Activity::Backward));
    let evaluate = [program.place(20, validate, Some(Activity::Forward)), program.place(22, validate, None)];
    program.run(50, &[&load[0], &load[1]]);
    assert_eq!(program.phases(), [(PhaseKind::Plain, 50, 1)]);
    for _ in 0..3 {
        program.run(10, &[&forward, &forward, &backward]);
        program.run(4, &[&evaluate[0], &evaluate[1]]);
    }
    assert_eq!(program.phases()[1], (PhaseKind::Evaluation, 12, 3));
    assert_eq!((program.phases()[0].0, program.phases()[0].2), (PhaseKind::Training, 3));
    assert_eq!(program.steps.numbering, 1);
}

#[test]
fn a_loop_over_a_sequence_is_part_of_the_step_that_backpropagates_it() {
    let mut program = Program::default();
    let batches = program.add_loop(None);
    let tokens = program.add_loop(batches);
    let cell = [program.place(4, tokens, Some(Activity::Forward)), program.place(6, tokens, None)];
    let backward = program.place(8, batches, Some(Activity::Backward));
    for _ in 0..5 {
        program.run(30, &[&cell[0], &cell[1]]);
        program.run(1, &[&backward]);
    }
    assert_eq!(program.phases(), [(PhaseKind::Training, 5, 1)]);
}

#[test]
fn a_loop_with_one_call_turns_when_the_call_starts_again() {
    let mut program = Program::default();
    let batches = program.add_loop(None);
    let layers = [(); 3].map(|()| program.place(4, batches, Some(Activity::Forward)));
    program.run(9, &[&layers[0], &layers[1], &layers[2], &layers[1]]);
    assert_eq!(program.phases(), [(PhaseKind::Evaluation, 9, 1)]);
}

#[test]
fn a_convolution_that_allocates_several_times_is_not_several_turns() {
    let mut program = Program::default();
    let epochs = program.add_loop(None);
    let batches = program.add_loop(epochs);
    let [model, loss] = [4, 6].map(|offset| program.place(offset, batches, Some(Activity::Forward)));
    let backward = program.place(8, batches, Some(Activity::Backward));
    for _ in 0..10 {
        let convolution = [576, 64, 4096, 4096].map(|size| (&model, 1, size));
        for (place, model, size) in convolution.into_iter().chain([(&loss, 2, 4), (&backward, 0, 4)]) {
            program.steps.observe(1, place, Sighting { model, size, ..Sighting::default() });
        }
    }
    assert_eq!(program.phases(), [(PhaseKind::Training, 10, 1)]);
}
