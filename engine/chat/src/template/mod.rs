//! Jinja as chat templates expect it: the dialect of transformers, with Python's ways of printing.

mod limits;

use std::error::Error as _;
use std::fmt::Write as _;
use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, ErrorKind, Value};
use regex::Regex;
use serde::Serialize;
use serde_json::Map;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use crate::Error;
use crate::stack::with_stack;
use limits::{Checked, Output};

const NAME: &str = "chat";

pub struct Template {
    environment: Environment<'static>,
    stack_bytes: usize,
}

impl Template {
    pub fn new(source: &str) -> Result<Self, Error> {
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        let mut environment = Environment::new();
        environment.set_syntax(syntax.clone());
        environment.add_filter(limits::STORABLE, limits::storable);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        environment.add_filter("string", to_string);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
        environment.add_function("strftime_now", |format: &str| {
            let mut text = String::new();
            write!(text, "{}", chrono::Local::now().format(format)).map(|()| text).map_err(failure)
        });
        // `generation` marks text for training; `with` is a block that does nothing.
        let generation = Regex::new(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})").expect("a constant");
        // Jinja reads every kind of line break in its source as `\n`.
        let source = generation.replace_all(source, "${1}with${2}").replace("\r\n", "\n").replace('\r', "\n");
        let Checked { source, stack_bytes } = limits::check(&source, syntax)?;
        let compile = || environment.add_template_owned(NAME, source).map_err(Error::from);
        with_stack(stack_bytes, compile).map_err(Error::Template)??;
        Ok(Self { environment, stack_bytes })
    }

    pub fn render(&self, variables: &Map<String, serde_json::Value>) -> Result<String, Error> {
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(limits::fuel(variables.values())));
        let render = || {
            let mut output = Output::default();
            environment.get_template(NAME)?.render_captured_to(Serde(variables), &mut output)?;
            Ok(String::from_utf8(output.0).map_err(failure)?)
        };
        with_stack(self.stack_bytes, render).map_err(Error::Template)?
    }
}

impl From<minijinja::Error> for Error {
    fn from(error: minijinja::Error) -> Self {
        Self::Template(match (error.kind(), error.source()) {
            (ErrorKind::OutOfFuel, _) => "it takes more steps or memory than a request of this size may".into(),
            (ErrorKind::WriteFailure, Some(cause)) => cause.to_string(),
            _ => error.to_string(),
        })
    }
}

fn failure(cause: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// `json.dumps` with `ensure_ascii=False`.
fn to_json(value: &Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let mut output = Output::default();
    match options.get::<Option<usize>>("indent")? {
        Some(indent) => {
            let indent = vec![b' '; indent.min(16)];
            value.serialize(&mut Serializer::with_formatter(&mut output, PrettyFormatter::with_indent(&indent)))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut output, Spaced)),
    }
    .map_err(failure)?;
    String::from_utf8(output.0).map_err(failure)
}

/// JSON on one line, spaced as `tojson` does it.
pub fn spaced_json(json: &impl Serialize) -> String {
    let mut bytes = Vec::new();
    json.serialize(&mut Serializer::with_formatter(&mut bytes, Spaced)).expect("JSON can be written to memory");
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Both languages turn to an exponent at the same sizes, but Python gives it a sign and two digits.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    let parts = text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)));
    parts.map_or(text.clone(), |(digits, exponent)| format!("{digits}e{exponent:+03}"))
}

fn to_string(value: &Value) -> String {
    let float = f64::try_from(value.clone()).ok().filter(|_| value.is_number() && !value.is_integer());
    float.map_or_else(|| value.to_string(), python_float)
}

struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }

    fn write_f64<W: ?Sized + io::Write>(&mut self, out: &mut W, number: f64) -> io::Result<()> {
        out.write_all(python_float(number).as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn render(source: &str) -> Result<String, Error> {
        Template::new(source)?.render(json!({"x": {"z": ["<é>", true], "a": null}}).as_object().unwrap())
    }

    #[test]
    fn values_print_as_in_python() {
        assert_eq!(render("{{ x | tojson(ensure_ascii=false) }}").unwrap(), r#"{"z": ["<é>", true], "a": null}"#);
        assert_eq!(
            render("{% generation %}{{ x.z[1] | string }} {{ x.a | string }}{% endgeneration %}").unwrap(),
            "True None"
        );
    }

    #[test]
    fn line_breaks_in_the_source_are_all_alike() {
        assert_eq!(render("{% if x %}\r\na\r\n{{ 'b\r\nc\\r' }}\rd{% endif %}").unwrap(), "a\nb\nc\r\nd");
    }

    #[test]
    fn a_namespace_takes_ordinary_values() {
        let source = "{% set n = namespace() %}{%- set n.a = x.z + [1] if x else 2 -%} {% set n.b, c = 3, 4 %}\
            {% set n.c | replace('a', 'b') %}a{% endset %}{{ n.a | length }}{{ n.b }}{{ n.c }}";
        assert_eq!(render(source).unwrap(), "33b");
    }

    #[test]
    fn what_would_cost_without_bound_is_an_error_that_names_the_limit() {
        let repeat = |first: &str, times: usize, next: &str| {
            format!(
                "{{% set n = namespace(a={first}) %}}{{% for _ in range({times}) %}}{next}{{% endfor %}}{{{{ n }}}}"
            )
        };
        for (source, cause) in [
            ("{{ raise_exception('no user') }}".into(), "no user"),
            (repeat("1", 9999, "{% for b in range(9999) %}{% endfor %}"), "more steps"),
            (repeat("1", 1, "{% set n.a = n %}"), "in a namespace"),
            (repeat("1", 1, "{% set n.a = {'k': [n]} %}"), "in a namespace"),
            (repeat("1", 9999, "{% set n.a = [n.a] %}"), "levels deep"),
            (repeat("'x'", 40, "{% set n.a = n.a + n.a %}"), "more steps or memory"),
            (repeat("1", 40, "{% set n.a = [n.a, n.a] %}"), "more steps or memory"),
            (repeat("'x' * 999999", 40, "{{ n.a }}"), "over 32 MiB"),
            (format!("{{{{ x{} }}}}", "+1".repeat(200_000)), "over 50000"),
            (format!("{{{{ x }}}}{}", " ".repeat(1 << 20)), "over 1 MiB"),
            ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(), "recursion"),
        ] {
            let error = render(&source).unwrap_err().to_string();
            assert!(error.contains(cause), "{cause}: {error}");
        }
    }

    #[test]
    fn the_longest_chains_that_are_allowed_fit_the_stack() {
        assert_eq!(render(&format!("{{{{ x.z | length{} }}}}", "+1".repeat(24_000))).unwrap(), "24002");
        assert_eq!(render(&format!("{{{{ x.a{} }}}}", "|string".repeat(24_000))).unwrap(), "None");
        let nested = "{% set a = [[[[[[[[a]]]]]]]] %}".repeat(2000);
        assert_eq!(render(&format!("{{% set a = 1 %}}{nested}{{{{ a | string | length }}}}")).unwrap(), "32001");
    }
}
