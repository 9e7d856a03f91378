//! What an answer must look like after its thinking, in llguidance's dialect of Lark, and what that will cost.

mod calls;
mod cost;
mod gbnf;
mod references;
mod rewrite;

use std::collections::HashMap;
use std::fmt::{Display, Write};

use serde_json::{Value, json};

use crate::{CallForm, Error, Tool};

const MAX_BYTES: usize = 8 << 20;
/// Parameters that share a rule add no text, but each one's schema is written out to find that.
const MAX_WRITTEN_BYTES: usize = 8 * MAX_BYTES;
/// A grammar's cost is counted in nodes, of which a plain property is about two.
const MAX_NODES: usize = 250_000;
/// Up to here, compiling takes a fraction of a second.
const CHEAP_NODES: usize = 20_000;
const TEXT_BYTES_A_NODE: usize = 32;
const MEMORY_BYTES_A_NODE: usize = 512;
const BASE_STACK_BYTES: usize = 16 << 20;

/// Either a value or calls may be written, if both are given.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Shape {
    /// One JSON value of this schema.
    pub schema: Option<Value>,
    pub calls: Option<CallShape>,
    /// A grammar in llama.cpp's notation. It stands alone.
    pub gbnf: Option<String>,
}

#[derive(Clone)]
pub struct CallShape {
    pub tools: Vec<Tool>,
    pub form: CallForm,
    pub several: bool,
}

impl Shape {
    pub fn is_free(&self) -> bool {
        self.schema.is_none() && self.calls.is_none() && self.gbnf.is_none()
    }
}

/// A grammar that is known to be within the limits, and is not yet compiled.
pub struct Grammar {
    pub(crate) lark: String,
    nodes: usize,
    /// What llguidance needs to follow its references.
    pub(crate) stack_bytes: usize,
    /// Whether it has calls in the XML form.
    pub(crate) has_xml: bool,
}

fn too_large(what: impl Display) -> Error {
    Error::Grammar(format!("it is too large: {what}"))
}

impl Grammar {
    /// None if anything may be written. This takes time in proportion to the size of the shape's text.
    pub fn new(shape: &Shape) -> Result<Option<Self>, Error> {
        let mut rules = Rules::default();
        if let Some(text) = &shape.gbnf {
            if shape.schema.is_some() || shape.calls.is_some() {
                return Err(Error::Gbnf("it cannot be combined with a schema or with tools".into()));
            }
            gbnf::write(text, &mut rules)?;
            return Ok(Some(rules.finish()));
        }
        let mut bodies = Vec::new();
        if let Some(schema) = &shape.schema {
            // Blanks are bounded, or a model could write nothing else for ever.
            bodies.push(rules.json(schema, json!({"whitespace_pattern": "[\\n\\t ]{1,40}"}))?);
        }
        if let Some(CallShape { tools, form, several }) = &shape.calls {
            let each = tools.iter().map(|tool| calls::write(tool, *form, true, &mut rules));
            let alternatives = each.collect::<Result<Vec<_>, _>>()?.join(" | ");
            let call = rules.add(alternatives)?;
            bodies.push(if *several { format!(r#"{call} ("\n" {call})*"#) } else { call });
        }
        if bodies.is_empty() {
            return Ok(None);
        }
        rules.define("start", format!(r"/\n\n?/? ({})", bodies.join(" | ")))?;
        Ok(Some(rules.finish()))
    }

    /// The start of a call to any of `tools`, up to its arguments.
    pub(crate) fn of_names(tools: &[Tool], form: CallForm) -> Result<Self, Error> {
        let mut rules = Rules::default();
        let first = if form == CallForm::Json { "{" } else { "<" };
        let heads: Vec<_> = tools.iter().map(|tool| literal(&(calls::head(tool, form) + first))).collect();
        rules.define("HEAD", heads.join(" | "))?;
        rules.define("start", "HEAD")?;
        Ok(rules.finish())
    }

    /// One whole call that the model has chosen to make.
    pub(crate) fn of_call(tool: &Tool, form: CallForm) -> Result<Self, Error> {
        let mut rules = Rules::default();
        let call = calls::write(tool, form, false, &mut rules)?;
        rules.define("start", call)?;
        Ok(rules.finish())
    }

    /// Whether compiling it may take more than a fraction of a second.
    pub fn is_costly(&self) -> bool {
        self.nodes > CHEAP_NODES
    }

    /// About what it takes once it is compiled.
    pub fn memory_bytes(&self) -> usize {
        self.nodes * MEMORY_BYTES_A_NODE
    }
}

/// A grammar being written. It fails as soon as it is past a limit.
#[derive(Default)]
struct Rules {
    lark: String,
    nodes: usize,
    stack_bytes: usize,
    has_xml: bool,
    names: usize,
    written_bytes: usize,
    /// Tools have many parameters alike, which share a rule.
    by_body: HashMap<String, String>,
}

impl Rules {
    fn charge(&mut self, nodes: usize) -> Result<(), Error> {
        self.nodes = self.nodes.saturating_add(nodes);
        if self.nodes > MAX_NODES {
            return Err(too_large(format!("it expands to over {MAX_NODES} nodes")));
        }
        Ok(())
    }

    fn new_name(&mut self) -> String {
        self.names += 1;
        format!("rule_{}", self.names)
    }

    fn define(&mut self, name: &str, body: impl Display) -> Result<(), Error> {
        let before = self.lark.len();
        _ = writeln!(self.lark, "{name}: {body}");
        if self.lark.len() > MAX_BYTES {
            return Err(too_large(format!("it is over {} MiB", MAX_BYTES >> 20)));
        }
        self.charge((self.lark.len() - before).div_ceil(TEXT_BYTES_A_NODE))
    }

    /// Returns the name of a rule with this body.
    fn add(&mut self, body: String) -> Result<String, Error> {
        self.add_with("", body)
    }

    fn add_with(&mut self, attributes: &str, body: String) -> Result<String, Error> {
        if let Some(name) = self.by_body.get(&body) {
            return Ok(name.clone());
        }
        let name = self.new_name();
        self.define(&format!("{name}{attributes}"), &body)?;
        self.by_body.insert(body, name.clone());
        Ok(name)
    }

    /// Returns the name of a rule for one value. `options` are llguidance's.
    fn json(&mut self, schema: &Value, mut options: Value) -> Result<String, Error> {
        let mut schema = if schema.is_object() { schema.clone() } else { json!({"allOf": [schema]}) };
        rewrite::fit_bounds(&mut schema);
        options["coerce_one_of"] = true.into();
        schema["x-guidance"] = options;
        let body = format!("%json {schema}");
        self.written_bytes += body.len();
        if self.written_bytes > MAX_WRITTEN_BYTES {
            return Err(too_large(format!("its parameters' schemas come to over {} MiB", MAX_WRITTEN_BYTES >> 20)));
        }
        if !self.by_body.contains_key(&body) {
            let cost = cost::estimate(&schema)?;
            self.stack_bytes = self.stack_bytes.max(cost.stack_bytes);
            self.charge(cost.nodes)?;
        }
        self.add(body)
    }

    fn finish(self) -> Grammar {
        let Self { lark, nodes, stack_bytes, has_xml, .. } = self;
        Grammar { lark, nodes, stack_bytes: BASE_STACK_BYTES + stack_bytes, has_xml }
    }
}

fn literal(text: &str) -> String {
    // Lark's strings take every escape of JSON's, but not a raw DEL.
    Value::from(text).to_string().replace('\u{7f}', r"\u007f")
}
