//! Fills a graph's input ports, and reads its output ports.

use std::sync::RwLockReadGuard;

use offload_backends::Frame;
use offload_placement::{GraphId, Plan, Port, Rows, Transfer, Value};

use super::EngineError;

/// The rows for one input port of a graph: one for each token of a step, in the order of its inputs.
#[derive(Clone, Copy, Debug)]
pub struct PortInput<'a> {
    /// The port.
    pub port: Port,
    /// Its rows, one after another.
    pub values: &'a [f32],
}

/// Fails unless `given` has `rows` rows for each of the graph's input ports, and nothing else.
pub(super) fn check(plan: &Plan, graph: GraphId, given: &[PortInput<'_>], rows: usize) -> Result<(), EngineError> {
    let pass = plan.schedule().passes.get(graph.0).ok_or(EngineError::UnknownGraph(graph.0))?;
    for (index, input) in given.iter().enumerate() {
        let exists = pass.inputs.iter().any(|&(port, _)| port == input.port);
        let is_repeated = given[..index].iter().any(|earlier| earlier.port == input.port);
        if !exists || is_repeated {
            return Err(EngineError::UnexpectedPort(input.port));
        }
    }
    for &(port, transfer) in &pass.inputs {
        let (needed, given) = (rows * plan.program()[transfer.value].width, values_of(given, port).len());
        if given != needed {
            return Err(EngineError::PortSize { port, needed, given });
        }
    }
    Ok(())
}

fn values_of<'a>(given: &[PortInput<'a>], port: Port) -> &'a [f32] {
    given.iter().find(|input| input.port == port).map_or(&[], |input| input.values)
}

/// Copies the rows of a frame's batch to its input ports. They begin at the step's `first_row`.
pub(super) fn fill(plan: &Plan, graph: GraphId, given: &[PortInput<'_>], first_row: usize, frame: &Frame) {
    for &(port, transfer) in &plan.schedule().passes[graph.0].inputs {
        let width = plan.program()[transfer.value].width;
        let values = &values_of(given, port)[first_row * width..][..frame.batch.rows.len() * width];
        frame.mailboxes.write(transfer.mailbox)[..values.len()].copy_from_slice(values);
    }
}

/// One output port of a batch that has ended.
pub(super) struct PortOutput<'a> {
    mailbox: RwLockReadGuard<'a, Vec<f32>>,
    shape: Value,
    wanted: &'a [u32],
}

impl<'a> PortOutput<'a> {
    pub fn new(plan: &Plan, transfer: Transfer, frame: &'a Frame) -> Self {
        let mailbox = frame.mailboxes.read(transfer.mailbox);
        PortOutput { mailbox, shape: plan.program()[transfer.value], wanted: &frame.batch.wanted }
    }

    /// The values of the batch's wanted row number `index`.
    pub fn row(&self, index: usize) -> &[f32] {
        let row = match self.shape.rows {
            Rows::All => self.wanted[index] as usize,
            Rows::Wanted => index,
        };
        &self.mailbox[row * self.shape.width..][..self.shape.width]
    }

    /// Each row that it has, with its index in a batch of so many rows.
    pub fn rows(&self, batch_rows: usize) -> impl Iterator<Item = (usize, &[f32])> {
        let has_all = self.shape.rows == Rows::All;
        let count = if has_all { batch_rows } else { self.wanted.len() };
        let rows = self.mailbox.chunks(self.shape.width).take(count).enumerate();
        rows.map(move |(index, values)| (if has_all { index } else { self.wanted[index] as usize }, values))
    }
}
