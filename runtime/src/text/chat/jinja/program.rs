//! Compiles a template, and inserts limit checks and Python's semantics into its bytecode, where minijinja has no
//! hooks.

use minijinja::machinery::{CodeGenerator, Instruction, Instructions, parse};
use minijinja::{Error, Value};

use super::limits::{BUILT, STORED, TIMED};
use super::python::{ATTRIBUTE, CONCATENATED, DICTIONARY_METHODS, GENERATOR, ITEM, ITERABLE};
use super::source::{ONE, syntax};

const NAME: &str = "template";
/// A filter or a test of ours has no place in minijinja's cache of those looked up.
const UNCACHED: u8 = !0;
/// Jinja's filters that give a generator.
const LAZY_FILTERS: [&str; 9] =
    ["batch", "items", "map", "reject", "rejectattr", "select", "selectattr", "slice", "unique"];

pub fn compile(source: &str) -> Result<Instructions<'_>, Error> {
    let mut generator = CodeGenerator::new(NAME, source);
    generator.compile_stmt(&parse(source, NAME, syntax()?)?);
    let (plain, _blocks) = generator.finish();
    let plain_instructions = || (0..).map_while(|index| plain.get(index));
    let has_markup =
        plain_instructions().any(|each| matches!(each, Instruction::ApplyFilter("safe" | "escape" | "e", ..)));

    let mut checked = Instructions::new(NAME, source);
    let mut starts = Vec::new();
    let mut count = 0;
    for (instruction, index) in plain_instructions().zip(0u32..) {
        starts.push(count);
        let previous = index.checked_sub(1).and_then(|index| plain.get(index));
        for instruction in expand(instruction.clone(), previous, has_markup) {
            count = 1 + checked.add_with_line(instruction, plain.get_line(index).unwrap_or(0) as u16);
        }
    }
    starts.push(count);
    for index in 0..count {
        use Instruction::{BuildMacro, Iterate, Jump, JumpIfFalse, JumpIfFalseOrPop, JumpIfTrueOrPop};
        if let Some(
            Iterate(target)
            | Jump(target)
            | JumpIfFalse(target)
            | JumpIfFalseOrPop(target)
            | JumpIfTrueOrPop(target)
            | BuildMacro(_, target, _),
        ) = checked.get_mut(index)
        {
            *target = starts[*target as usize];
        }
    }
    Ok(checked)
}

/// The instructions that replace `instruction`.
fn expand<'a>(
    instruction: Instruction<'a>,
    previous: Option<&Instruction<'_>>,
    has_markup: bool,
) -> Vec<Instruction<'a>> {
    use Instruction::*;
    let filter = |name, values| ApplyFilter(name, Some(values), UNCACHED);
    // A test, unlike a filter, is not charged for the size of its value.
    let check = |name| vec![DupTop, PerformTest(name, Some(1), UNCACHED), DiscardTop];
    let follows_method_name =
        matches!(previous, Some(LoadConst(key)) if key.as_str().is_some_and(|key| DICTIONARY_METHODS.contains(&key)));
    let (before, after) = match instruction {
        Lookup(ONE) => return vec![LoadConst(Value::from(1))],
        GetAttr(name) if DICTIONARY_METHODS.contains(&name) => {
            return vec![LoadConst(name.into()), filter(ATTRIBUTE, 2)];
        }
        GetItem if follows_method_name => return vec![filter(ITEM, 2)],
        SetAttr(name) => {
            let test = PerformTest(STORED, Some(2), UNCACHED);
            (vec![Swap, DupTop, LoadConst(name.into()), test, DiscardTop, Swap], Vec::new())
        }
        PushLoop(_) => (check(ITERABLE), Vec::new()),
        // A filter is charged for the length of its first argument, unless that is in a tuple.
        StringConcat => return vec![BuildTuple(Some(2)), filter(CONCATENATED, 1)],
        // In Jinja, text that is added to a `safe` string is escaped, whether or not other text is.
        Add if has_markup => {
            (vec![LoadConst(true.into()), PushAutoEscape], [vec![PopAutoEscape], check(BUILT)].concat())
        }
        ApplyFilter(name, ..) if LAZY_FILTERS.contains(&name) => {
            (Vec::new(), [check(BUILT), vec![filter(GENERATOR, 1)]].concat())
        }
        Add | Mul | BuildList(_) | BuildTuple(_) | BuildMap(_) => (Vec::new(), check(BUILT)),
        ApplyFilter(..) | CallFunction(..) | CallMethod(..) | CallObject(_) => (Vec::new(), check(BUILT)),
        // These may go through all that their values hold.
        Eq | Ne | Gt | Gte | Lt | Lte | In | CompareAndPreserve(_) | GetItem | PerformTest(..) => {
            (Vec::new(), check(TIMED))
        }
        _ => return vec![instruction],
    };
    [before, vec![instruction], after].concat()
}
