//! Jinja as chat templates expect it: the dialect of transformers, with Python's ways of printing.

use std::fmt::Write as _;
use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, ErrorKind, Value};
use regex::Regex;
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use crate::Error;

/// Instructions for one rendering, so that no template can loop for ever.
const FUEL: u64 = 20_000_000;

pub struct Template(Environment<'static>);

impl Template {
    pub fn new(source: &str) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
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
        environment.add_template_owned("chat", generation.replace_all(source, "${1}with${2}").into_owned())?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: &impl Serialize) -> Result<String, Error> {
        Ok(self.0.get_template("chat")?.render(Serde(variables))?)
    }
}

impl From<minijinja::Error> for Error {
    fn from(error: minijinja::Error) -> Self {
        Self::Template(error.to_string())
    }
}

fn failure(cause: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// `json.dumps` with `ensure_ascii=False`.
fn to_json(value: &Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let mut bytes = Vec::new();
    match options.get::<Option<usize>>("indent")? {
        Some(indent) => {
            let indent = vec![b' '; indent.min(16)];
            value.serialize(&mut Serializer::with_formatter(&mut bytes, PrettyFormatter::with_indent(&indent)))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut bytes, Spaced)),
    }
    .map_err(failure)?;
    String::from_utf8(bytes).map_err(failure)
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
        Template::new(source)?.render(&json!({"x": {"z": ["<é>", true], "a": null}}))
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
    fn exceptions_and_endless_loops_are_errors() {
        assert!(render("{{ raise_exception('no user') }}").unwrap_err().to_string().contains("no user"));
        assert!(render("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}").is_err());
    }
}
