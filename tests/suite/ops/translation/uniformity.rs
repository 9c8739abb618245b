//! Finds the barriers that FXC, the HLSL compiler that comes with Windows, rejects with errors X3663 and X4026.
//!
//! FXC wants proof that all threads of a workgroup reach each barrier. To it, a value *varies* between threads if it comes
//! from the thread's id or from memory that threads can write, even when all of them read one address. A barrier may not
//! lie in a branch or a loop that such a value controls, nor after a `return`, `break` or `continue` that one controls.
//! naga accepts all of these. This check follows WGSL's rules, so that `workgroupUniformLoad` is the only way to make
//! a value uniform.

use std::collections::{BTreeSet, HashMap, HashSet};

use naga::{
    AddressSpace, Binding, Block, BuiltIn, Expression, Function, Handle, Literal, Module, Statement, StorageAccess,
    UnaryOperator,
};

/// The names of the functions that may reach a barrier with only some of a workgroup's threads.
pub fn functions_with_divergent_barriers(module: &Module) -> BTreeSet<String> {
    let mut findings = Findings::default();
    for entry in &module.entry_points {
        let arguments = entry.function.arguments.iter();
        let varies = arguments.map(|argument| argument.binding != Some(Binding::BuiltIn(BuiltIn::WorkGroupId)));
        let context = CallContext { varying_arguments: varies.collect(), is_divergent: false };
        analyse_call(module, &entry.function, &context, &mut findings);
    }
    findings.divergent_functions
}

/// What a function's verdict depends on. FXC inlines every function, so each call is judged on its own.
#[derive(PartialEq, Eq, Hash)]
struct CallContext {
    varying_arguments: Vec<bool>,
    /// Whether only some threads may make the call.
    is_divergent: bool,
}

#[derive(Default)]
struct Findings {
    divergent_functions: BTreeSet<String>,
    /// For each call that has been analysed, whether its result varies.
    calls: HashMap<(Handle<Function>, CallContext), bool>,
}

/// Returns whether the result varies.
fn analyse_call(module: &Module, function: &Function, context: &CallContext, findings: &mut Findings) -> bool {
    let mut analysis =
        CallAnalysis { module, function, context, varying: HashSet::new(), result_varies: false, findings };
    // A variable that varies anywhere counts as varying everywhere, so this repeats until no more turn up.
    loop {
        let known = analysis.varying.len();
        analysis.block(&function.body, context.is_divergent);
        if analysis.varying.len() == known {
            return analysis.result_varies;
        }
    }
}

/// The ways out of a block that only some threads may take.
#[derive(Clone, Copy, Default)]
struct DivergentExits {
    of_function: bool,
    of_loop: bool,
}

struct CallAnalysis<'a> {
    module: &'a Module,
    function: &'a Function,
    context: &'a CallContext,
    /// The values and local variables that are known to vary.
    varying: HashSet<Handle<Expression>>,
    result_varies: bool,
    findings: &'a mut Findings,
}

impl CallAnalysis<'_> {
    fn block(&mut self, block: &Block, starts_divergent: bool) -> DivergentExits {
        let mut exits = DivergentExits::default();
        for statement in block {
            let more = self.statement(statement, starts_divergent || exits.of_function || exits.of_loop);
            exits.of_function |= more.of_function;
            exits.of_loop |= more.of_loop;
        }
        exits
    }

    fn statement(&mut self, statement: &Statement, is_divergent: bool) -> DivergentExits {
        let mut exits = DivergentExits::default();
        match statement {
            Statement::Emit(values) => {
                for value in values.clone() {
                    self.mark_if(self.operands(value).into_iter().any(|operand| self.varies(operand)), value);
                }
            }
            Statement::Block(block) => return self.block(block, is_divergent),
            Statement::If { condition, accept, reject } => {
                let is_divergent = is_divergent || self.varies(*condition);
                for (branch, taken_if) in [(accept, true), (reject, false)] {
                    if self.constant(*condition).is_none_or(|value| value == taken_if) {
                        let more = self.block(branch, is_divergent);
                        exits.of_function |= more.of_function;
                        exits.of_loop |= more.of_loop;
                    }
                }
            }
            Statement::Loop { body, continuing, break_if: None } => {
                let first_turn = self.block(body, is_divergent);
                let loses_threads = first_turn.of_function || first_turn.of_loop;
                self.block(continuing, is_divergent || loses_threads);
                let later_turns = if loses_threads && !is_divergent { self.block(body, true) } else { first_turn };
                exits.of_function = later_turns.of_function;
            }
            Statement::Break | Statement::Continue => exits.of_loop = is_divergent,
            Statement::Return { value } => {
                exits.of_function = is_divergent;
                self.result_varies |= is_divergent || value.is_some_and(|value| self.varies(value));
            }
            Statement::Store { pointer, value } => {
                let varies = is_divergent || self.varies(*pointer) || self.varies(*value);
                self.mark_if(varies, self.variable(*pointer));
            }
            Statement::Atomic { result, .. } => self.varying.extend(result),
            Statement::ControlBarrier(_) | Statement::WorkGroupUniformLoad { .. } => {
                if is_divergent {
                    self.findings.divergent_functions.insert(self.function.name.clone().unwrap());
                }
            }
            Statement::Call { function, arguments, result } => {
                for &argument in arguments {
                    // The callee may store anything through a pointer.
                    let variable = self.variable(argument);
                    self.mark_if(matches!(self.function.expressions[variable], Expression::LocalVariable(_)), variable);
                }
                let varying_arguments = arguments.iter().map(|&argument| self.varies(argument)).collect();
                let result_varies = self.call(*function, CallContext { varying_arguments, is_divergent });
                if result_varies {
                    self.varying.extend(result);
                }
            }
            other => panic!("the check does not know {other:?}"),
        }
        exits
    }

    fn call(&mut self, callee: Handle<Function>, context: CallContext) -> bool {
        let call = (callee, context);
        if let Some(&result_varies) = self.findings.calls.get(&call) {
            return result_varies;
        }
        let result_varies = analyse_call(self.module, &self.module.functions[callee], &call.1, self.findings);
        self.findings.calls.insert(call, result_varies);
        result_varies
    }

    fn mark_if(&mut self, varies: bool, value: Handle<Expression>) {
        if varies {
            self.varying.insert(value);
        }
    }

    fn varies(&self, value: Handle<Expression>) -> bool {
        match self.function.expressions[value] {
            Expression::FunctionArgument(index) => self.context.varying_arguments[index as usize],
            Expression::GlobalVariable(global) => match self.module.global_variables[global].space {
                AddressSpace::Immediate => false,
                AddressSpace::Storage { access } => access.contains(StorageAccess::STORE),
                _ => true,
            },
            _ => self.varying.contains(&value),
        }
    }

    /// The whole variable that a pointer points into.
    fn variable(&self, pointer: Handle<Expression>) -> Handle<Expression> {
        match self.function.expressions[pointer] {
            Expression::Access { base, .. } | Expression::AccessIndex { base, .. } => self.variable(base),
            _ => pointer,
        }
    }

    /// The value of a condition that is fixed when the shader is compiled.
    fn constant(&self, condition: Handle<Expression>) -> Option<bool> {
        let expression = match self.function.expressions[condition] {
            Expression::Constant(constant) => &self.module.global_expressions[self.module.constants[constant].init],
            Expression::Unary { op: UnaryOperator::LogicalNot, expr } => {
                return self.constant(expr).map(|value| !value);
            }
            ref other => other,
        };
        if let Expression::Literal(Literal::Bool(value)) = *expression { Some(value) } else { None }
    }

    fn operands(&self, value: Handle<Expression>) -> Vec<Handle<Expression>> {
        match self.function.expressions[value] {
            Expression::Compose { ref components, .. } => components.clone(),
            Expression::Access { base, index } => vec![base, index],
            Expression::Binary { left, right, .. } => vec![left, right],
            Expression::Select { condition, accept, reject } => vec![condition, accept, reject],
            Expression::Math { arg, arg1, arg2, arg3, .. } => {
                [Some(arg), arg1, arg2, arg3].into_iter().flatten().collect()
            }
            Expression::AccessIndex { base: operand, .. }
            | Expression::Splat { value: operand, .. }
            | Expression::Swizzle { vector: operand, .. }
            | Expression::Load { pointer: operand }
            | Expression::Unary { expr: operand, .. }
            | Expression::Relational { argument: operand, .. }
            | Expression::As { expr: operand, .. }
            | Expression::Bitcast { expr: operand, .. } => vec![operand],
            ref other => panic!("the check does not know {other:?}"),
        }
    }
}

/// FXC gives the same verdict on each of these.
#[test]
fn a_barrier_diverges_where_fxc_says_so() {
    let cases = [
        ("if thread == 0u { return; } workgroupBarrier();", true),
        ("if written[0] == 0u { return; } workgroupBarrier();", true),
        ("if load() == 0u { written[thread] = 1u; workgroupBarrier(); }", true),
        ("for (var i = 0u; i < written[0]; i++) { workgroupBarrier(); }", true),
        ("loop { workgroupBarrier(); if written[0] == 0u { break; } }", true),
        ("var end = 1u; if thread == 0u { end = 2u; } for (var i = 0u; i < end; i++) { workgroupBarrier(); }", true),
        ("if block.x == 0u { return; } workgroupBarrier();", false),
        ("if read_only[block.x] == 0u { return; } workgroupBarrier();", false),
        ("for (var i = thread; i < 99u; i += 64u) { written[i] = 0u; } workgroupBarrier();", false),
        (
            "if thread == 0u { word = load(); } if workgroupUniformLoad(&word) == 0u { return; } workgroupBarrier();",
            false,
        ),
    ];
    for (body, diverges) in cases {
        let source = format!(
            "@group(0) @binding(0) var<storage, read_write> written: array<u32>;
            @group(0) @binding(1) var<storage, read> read_only: array<u32>;
            var<workgroup> word: u32;
            fn load() -> u32 {{ return written[0]; }}
            @compute @workgroup_size(64)
            fn main(@builtin(workgroup_id) block: vec3u, @builtin(local_invocation_index) thread: u32) {{ {body} }}"
        );
        let found = functions_with_divergent_barriers(&naga::front::wgsl::parse_str(&source).unwrap());
        assert_eq!(!found.is_empty(), diverges, "{body}");
    }
}
