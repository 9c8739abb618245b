//! Tests a graph's inputs and outputs (ports): hidden states beside the logits, and a second graph beside the text
//! model.

use offload::{
    Machine, Model, PlanOptions,
    engine::{Engine, EngineError, Input, Logits, PortInput, StepOptions},
};
use offload_backends::gpu::Api;
use offload_kernels::{Format, Phase};
use offload_placement::{DeviceId, GraphId, Limits, Op, Placement, Port, Projection, Role, TensorId, ValueId, lower};
use safetensors::{Dtype, SafeTensors};

use crate::{
    gpu::{
        apis::on_both_apis,
        rig::{GPU, GpuRig},
    },
    ops::{
        case::GraphCase,
        naive::{self, EXACT, assert_close, uniform},
    },
    support::{fixtures, rig::CpuRig},
};

on_both_apis!(hidden_rows_come_from_a_gpu, a_second_graph_runs_on_a_gpu_and_across_devices);

/// The output matrix of the fixture `llama`, read from its file.
fn head() -> Vec<f32> {
    let file = std::fs::read(fixtures::path("llama").join("model.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&file).unwrap();
    let tensor = tensors.tensor("lm_head.weight").or_else(|_| tensors.tensor("model.embed_tokens.weight")).unwrap();
    assert_eq!(tensor.dtype(), Dtype::F32);
    bytemuck::pod_collect_to_vec(tensor.data())
}

/// The head turns each hidden row into transformers' logits.
fn check_hidden_rows(machine: &Machine) {
    let fixture = fixtures::Fixture::named("llama");
    let (model, reference, head) = (Model::open(fixtures::path("llama")).unwrap(), fixture.reference(), head());
    let kv_format = fixtures::limits().kv_format;
    let options = PlanOptions { hidden: true, kv_format, batch_rows: Some(11), ..PlanOptions::default() };
    let mut engine = model.load(machine, &options).unwrap();
    for phase in [Phase::Prefill, Phase::Decode] {
        let input = Input { sequence: engine.create_sequence(), tokens: &reference.tokens, phase, logits: Logits::All };
        let (mut given, mut derived) = (Vec::new(), Vec::new());
        let stepped = engine.step(&[input], |row| {
            given.extend(row.values);
            derived.extend(naive::product(&head, 1.0, row.hidden.unwrap()));
        });
        stepped.unwrap();
        engine.release(input.sequence).unwrap();
        assert!(reference.distance(&given) <= fixture.bar && reference.distance(&derived) <= fixture.bar, "{phase:?}");
    }
}

#[test]
fn hidden_rows_come_from_the_cpu_if_they_were_asked_for() {
    let machine = Machine::detect(&fixtures::cpu()).unwrap();
    check_hidden_rows(&machine);

    let mut engine = Model::open(fixtures::path("llama")).unwrap().load(&machine, &PlanOptions::default()).unwrap();
    let input = Input { sequence: engine.create_sequence(), tokens: &[1], phase: Phase::Decode, logits: Logits::Last };
    let mut have_hidden = Vec::new();
    engine.step(&[input], |row| have_hidden.push(row.hidden.is_some())).unwrap();
    assert_eq!(have_hidden, [false]);
}

fn hidden_rows_come_from_a_gpu(api: Api) -> Option<()> {
    let rig = GpuRig::new(api)?;
    check_hidden_rows(&rig.machine);
    assert!(rig.machine.gpu_counters(GPU).sent_bytes.get() > 0);
    Some(())
}

const WIDTH: usize = 32;
const VOCABULARY: usize = 20;
const SECOND: GraphId = GraphId(1);

/// A text graph of an embedding and a head, and a second graph in the manner of a multi-token head: it adds a given
/// row to the same embedding, and multiplies that by `mixer` and then by the same head.
struct TwoGraphs {
    case: GraphCase,
    embedding: TensorId,
    mixer: TensorId,
    head: TensorId,
}

fn linear(case: &mut GraphCase, weight: TensorId, x: ValueId) -> ValueId {
    case.push(Op::Linear { projections: vec![Projection { weight, bias: None }], scale: 1.0 }, &[x])
}

fn end_with_head(case: &mut GraphCase, head: TensorId, x: ValueId) {
    let wanted = case.push(Op::KeepWanted, &[x]);
    let logits = linear(case, head, wanted);
    case.program.add_output(Port::Logits, logits);
}

impl TwoGraphs {
    fn new() -> TwoGraphs {
        let mut case = GraphCase::new();
        let embedding = case.random(Role::Embedding, Format::F32, [1, VOCABULARY, WIDTH]);
        let [mixer, head] = [WIDTH, VOCABULARY].map(|rows| case.random(Role::Embedding, Format::F32, [1, rows, WIDTH]));
        let embedded = case.push(Op::Embed { table: embedding, scale: 1.0 }, &[]);
        end_with_head(&mut case, head, embedded);

        assert_eq!(case.program.begin_graph(), SECOND);
        let given = case.program.add_input(Port::Hidden, WIDTH);
        let embedded = case.push(Op::Embed { table: embedding, scale: 1.0 }, &[]);
        let sum = case.push(Op::Add { scale: 1.0 }, &[embedded, given]);
        let mixed = linear(&mut case, mixer, sum);
        case.program.add_output(Port::Hidden, mixed);
        end_with_head(&mut case, head, mixed);
        TwoGraphs { case, embedding, mixer, head }
    }

    fn rig(&self) -> CpuRig {
        CpuRig::of_case(&self.case, Limits { batch_rows: 4, sequences: 3, ..Limits::new(64) })
    }

    fn embed(&self, token: u32) -> &[f32] {
        &self.case.matrix(self.embedding, 0)[token as usize * WIDTH..][..WIDTH]
    }

    fn times(&self, matrix: TensorId, x: &[f32]) -> Vec<f32> {
        naive::product(self.case.matrix(matrix, 0), 1.0, x)
    }

    fn check_text(&self, engine: &mut Engine, phase: Phase) {
        let input = Input { sequence: engine.create_sequence(), tokens: &[3, 7], phase, logits: Logits::Last };
        let mut logits = Vec::new();
        engine.step(&[input], |row| logits.extend(row.values)).unwrap();
        assert_close(&logits, &self.times(self.head, self.embed(7)), EXACT, "the text graph");
        engine.release(input.sequence).unwrap();
    }

    /// Two sequences share several batches. The first wants its last row, and the second every row.
    fn check_second(&self, engine: &mut Engine, phase: Phase, rng: &mut fastrand::Rng) {
        const FIRST_ROWS: usize = 6;
        let tokens = Vec::from_iter((0..15).map(|_| rng.u32(..VOCABULARY as u32)));
        let values = uniform(tokens.len() * WIDTH, rng);
        let inputs = [(&tokens[..FIRST_ROWS], Logits::Last), (&tokens[FIRST_ROWS..], Logits::All)]
            .map(|(tokens, logits)| Input { sequence: engine.create_sequence(), tokens, phase, logits });

        let (given, mut delivered) = ([PortInput { port: Port::Hidden, values: &values }], Vec::new());
        let stepped = engine.step_graph(SECOND, &inputs, &given, StepOptions::default(), |row| {
            let index = row.input * FIRST_ROWS + row.token;
            let sum = naive::add(self.embed(tokens[index]), 1.0, &values[index * WIDTH..][..WIDTH]);
            let mixed = self.times(self.mixer, &sum);
            let expected = if row.port == Port::Hidden { mixed } else { self.times(self.head, &mixed) };
            assert_close(row.values, &expected, EXACT, &format!("{:?} of row {index}", row.port));
            delivered.push((index, row.port));
        });
        stepped.unwrap();
        // The hidden rows are those from before the graph picks out the rows that want logits.
        for (port, first) in [(Port::Hidden, 0), (Port::Logits, FIRST_ROWS - 1)] {
            let rows = delivered.iter().filter(|&&(_, each)| each == port).map(|&(index, _)| index);
            assert_eq!(Vec::from_iter(rows), Vec::from_iter(first..tokens.len()));
        }
        for input in inputs {
            engine.release(input.sequence).unwrap();
        }
    }

    /// The graphs take turns, so that neither may rely on what the other has left.
    fn check(&self, engine: &mut Engine) {
        let mut rng = fastrand::Rng::with_seed(0);
        for phase in [Phase::Prefill, Phase::Decode] {
            self.check_second(engine, phase, &mut rng);
            self.check_text(engine, phase);
        }
    }
}

#[test]
fn a_second_graph_runs_on_the_cpu() {
    let model = TwoGraphs::new();
    model.check(&mut model.rig().engine());
}

fn a_second_graph_runs_on_a_gpu_and_across_devices(api: Api) -> Option<()> {
    let (gpu, model) = (GpuRig::new(api)?, TwoGraphs::new());
    let CpuRig { network, limits, .. } = model.rig();
    // Bit `n` of each says whether node `n` is on the GPU. The text graph has the first three.
    for on_gpu in [0b11111111, 0b11111000, 0b00000111, 0b10101010, 0b01010101] {
        let homes = (0..8).map(|node| if on_gpu >> node & 1 == 1 { GPU } else { DeviceId::HOST });
        let placement = Placement { pipeline_depth: 3, ..Placement::new(homes.collect()) };
        let plan = lower(&network.program, gpu.machine.hardware(), &limits, &placement).unwrap();
        model.check(&mut gpu.load(&network, plan));
    }
    Some(())
}

#[test]
fn a_step_with_the_wrong_ports_is_refused_and_changes_nothing() {
    let model = TwoGraphs::new();
    let mut rig = model.rig();
    let mut engine = rig.engine();
    let sequence = engine.create_sequence();
    let inputs = [Input { sequence, tokens: &[1, 2], phase: Phase::Prefill, logits: Logits::All }];
    let hidden = PortInput { port: Port::Hidden, values: &[0.0; 2 * WIDTH] };
    let wrong_size = |given| EngineError::PortSize { port: Port::Hidden, needed: 2 * WIDTH, given };
    let cases = [
        (GraphId(2), vec![], EngineError::UnknownGraph(2)),
        (SECOND, vec![], wrong_size(0)),
        (SECOND, vec![PortInput { values: &[0.0; 3 * WIDTH], ..hidden }], wrong_size(3 * WIDTH)),
        (SECOND, vec![hidden, hidden], EngineError::UnexpectedPort(Port::Hidden)),
        (GraphId::TEXT, vec![hidden], EngineError::UnexpectedPort(Port::Hidden)),
    ];
    for (graph, given, error) in cases {
        assert_eq!(
            engine.step_graph(graph, &inputs, &given, StepOptions::default(), |_| panic!("the step ran")),
            Err(error)
        );
    }
    assert_eq!(engine.sequence_len(sequence), Ok(0));
    model.check(&mut engine);

    rig.limits.outputs.clear();
    assert_eq!(rig.engine().step(&[], |_| {}), Err(EngineError::NoLogits));
}
