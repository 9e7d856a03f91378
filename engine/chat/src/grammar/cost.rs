//! What a JSON schema will cost llguidance, found before it starts.
//!
//! llguidance merges the keywords of a schema by copying: each alternative gets a copy of its siblings, and a reference
//! with siblings gets a copy of its target. So a short schema can grow exponentially. This does the same merges on
//! outlines, whose copies are shared and only counted.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use serde_json::{Map, Value};

use super::references::References;
use super::{MAX_NODES, TEXT_BYTES_A_NODE, too_large};
use crate::Error;
use crate::stack::with_stack;
use crate::tools::items;

/// In one object, the required names included. Its grammar is built by recursion, in time that grows as the square.
pub const MAX_PROPERTIES: usize = 1000;
/// With `minProperties` or `maxProperties`, the time grows as the cube.
const MAX_COUNTED_PROPERTIES: usize = 64;
const MAX_LINKS: usize = 10_000;
pub const MAX_PATTERN_BYTES: usize = 4096;
const MAX_CONSTANT_BYTES: usize = 16 << 10;
/// Nodes that are copied on the way, whether or not they are kept.
const MAX_COPIED_NODES: usize = 8 * MAX_NODES;
/// llguidance gives up at the same depth.
const MAX_MERGE_DEPTH: usize = 128;
/// Steps of the work that grows as the square, which cost as much as one node.
const PAIRS_A_NODE: usize = 32;
const NODES_A_PATTERN: usize = 32;
const STACK_BYTES_A_LINK: usize = 24 << 10;
const OWN_STACK_BYTES: usize = 4 << 20;

pub struct Cost {
    pub nodes: usize,
    pub stack_bytes: usize,
}

pub fn estimate(schema: &Value) -> Result<Cost, Error> {
    let references = References::new(schema);
    if references.links > MAX_LINKS {
        return Err(too_large(format!("over {MAX_LINKS} of its objects have references")));
    }
    let stack_bytes = references.links * STACK_BYTES_A_LINK;
    let count = || -> Result<usize, Error> {
        let mut merger = Merger { references, targets: HashMap::new(), copied: 0 };
        let root = merger.outline(schema)?;
        Ok(root.nodes + merger.targets.values().flatten().map(|target| target.nodes).sum::<usize>())
    };
    let nodes = with_stack(OWN_STACK_BYTES + stack_bytes, count).map_err(Error::Grammar)??;
    Ok(Cost { nodes, stack_bytes })
}

/// A schema with all but its size left out.
struct Outline<'a> {
    /// With every copy counted.
    nodes: usize,
    form: Form<'a>,
}

enum Form<'a> {
    Any,
    Reference(&'a Value),
    Alternatives(Vec<Shared<'a>>),
    Constraints(Constraints<'a>),
}

type Shared<'a> = Rc<Outline<'a>>;

#[derive(Default)]
struct Constraints<'a> {
    /// The cost of its own keywords.
    own: usize,
    places: BTreeMap<Place<'a>, Shared<'a>>,
    /// For the properties and items that have no place of their own.
    rest: Option<Shared<'a>>,
    counts_properties: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place<'a> {
    Property(&'a str),
    Item(usize),
}

struct Merger<'a> {
    references: References<'a>,
    /// By address. None while a target is being read.
    targets: HashMap<*const Value, Option<Shared<'a>>>,
    copied: usize,
}

fn any<'a>() -> Shared<'a> {
    Rc::new(Outline { nodes: 1, form: Form::Any })
}

impl<'a> Merger<'a> {
    fn outline(&mut self, schema: &'a Value) -> Result<Shared<'a>, Error> {
        let Value::Object(keywords) = schema else { return Ok(any()) };
        let mut whole = self.own_keywords(schema, keywords)?;
        for (keyword, value) in keywords {
            let parts = match keyword.as_str() {
                "allOf" => self.each(value, Self::outline)?,
                "const" => vec![self.constant(value)?],
                "enum" => vec![self.alternatives(value, Self::constant)?],
                "anyOf" => vec![self.alternatives(value, Self::outline)?],
                "oneOf" => {
                    // Every pair is tested for overlap.
                    self.copy(items(value).count().pow(2) / PAIRS_A_NODE)?;
                    vec![self.alternatives(value, Self::outline)?]
                }
                "$ref" => {
                    value.as_str().map(|reference| self.reference(reference)).into_iter().collect::<Result<_, _>>()?
                }
                _ => continue,
            };
            for part in parts {
                // A reference is copied in, unless it stands alone.
                let is_copied = matches!(whole.form, Form::Any) && keyword == "$ref" && has_siblings(keywords);
                whole = if is_copied { self.inline(&part) } else { self.merge(&whole, &part, 0)? };
            }
        }
        Ok(whole)
    }

    fn own_keywords(&mut self, schema: &'a Value, keywords: &'a Map<String, Value>) -> Result<Shared<'a>, Error> {
        if !keywords.keys().any(|keyword| is_constraint(keyword)) {
            return Ok(any());
        }
        let mut constraints = Constraints { own: pattern_nodes(schema["pattern"].as_str())?, ..Constraints::default() };
        constraints.counts_properties =
            ["minProperties", "maxProperties"].iter().any(|name| keywords.contains_key(*name));
        for name in items(&schema["required"]).filter_map(Value::as_str) {
            constraints.places.insert(Place::Property(name), any());
        }
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            constraints.places.insert(Place::Property(name), self.outline(property)?);
        }
        for (index, item) in items(&schema["prefixItems"]).chain(items(&schema["items"])).enumerate() {
            constraints.places.insert(Place::Item(index), self.outline(item)?);
        }
        let mut others = Vec::new();
        let patterns = schema["patternProperties"].as_object();
        for (pattern, property) in patterns.into_iter().flatten() {
            // Each is tested against the other patterns, and against every name.
            let tests = patterns.map_or(0, Map::len) * NODES_A_PATTERN + constraints.places.len();
            constraints.own += pattern_nodes(Some(pattern))? + tests;
            others.push(self.outline(property)?);
        }
        for keyword in ["additionalProperties", "items", "additionalItems"] {
            others.extend(
                keywords.get(keyword).filter(|value| value.is_object()).map(|value| self.outline(value)).transpose()?,
            );
        }
        constraints.rest = (!others.is_empty()).then(|| self.one_of(others)).transpose()?;

        // The keywords are read once for each type.
        let one = self.constrain(constraints)?;
        let containers = items(&schema["type"]).filter(|kind| *kind == "object" || *kind == "array").count();
        self.one_of(vec![one; containers.max(1)])
    }

    fn constant(&mut self, value: &'a Value) -> Result<Shared<'a>, Error> {
        let mut constraints =
            Constraints { own: text_nodes(value.as_str().unwrap_or_default())?, ..Constraints::default() };
        for (name, entry) in value.as_object().into_iter().flatten() {
            constraints.places.insert(Place::Property(name), self.constant(entry)?);
        }
        for (index, item) in items(value).enumerate() {
            constraints.places.insert(Place::Item(index), self.constant(item)?);
        }
        self.constrain(constraints)
    }

    fn reference(&mut self, reference: &str) -> Result<Shared<'a>, Error> {
        let target = self.references.resolve(reference)?;
        let address = std::ptr::from_ref(target);
        if !self.targets.contains_key(&address) {
            self.targets.insert(address, None);
            let outline = self.outline(target)?;
            self.targets.insert(address, Some(outline));
        }
        Ok(Rc::new(Outline { nodes: 1, form: Form::Reference(target) }))
    }

    /// A reference's target. llguidance refuses to copy one that it is still reading, so that costs nothing.
    fn inline(&self, outline: &Shared<'a>) -> Shared<'a> {
        let Form::Reference(target) = outline.form else { return outline.clone() };
        self.targets[&std::ptr::from_ref(target)].clone().unwrap_or_else(any)
    }

    /// What fits both.
    fn merge(&mut self, left: &Shared<'a>, right: &Shared<'a>, depth: usize) -> Result<Shared<'a>, Error> {
        if depth > MAX_MERGE_DEPTH {
            return Err(too_large(format!("its keywords are merged over {MAX_MERGE_DEPTH} levels deep")));
        }
        self.copy(if depth == 0 { 1 } else { left.nodes + right.nodes })?;
        match (&left.form, &right.form) {
            (Form::Any, _) => Ok(right.clone()),
            (_, Form::Any) => Ok(left.clone()),
            (Form::Reference(_), _) | (_, Form::Reference(_)) => {
                self.merge(&self.inline(left), &self.inline(right), depth + 1)
            }
            (Form::Alternatives(options), _) => {
                let merged = options.iter().map(|option| self.merge(option, right, depth + 1));
                let merged = merged.collect::<Result<_, _>>()?;
                self.one_of(merged)
            }
            (_, Form::Alternatives(_)) => self.merge(right, left, depth + 1),
            (Form::Constraints(left), Form::Constraints(right)) => self.merge_constraints(left, right, depth + 1),
        }
    }

    fn merge_constraints(
        &mut self,
        left: &Constraints<'a>,
        right: &Constraints<'a>,
        depth: usize,
    ) -> Result<Shared<'a>, Error> {
        let mut places = BTreeMap::new();
        for &place in left.places.keys().chain(right.places.keys().filter(|place| !left.places.contains_key(place))) {
            let at =
                |side: &Constraints<'a>| side.places.get(&place).or(side.rest.as_ref()).cloned().unwrap_or_else(any);
            places.insert(place, self.merge(&at(left), &at(right), depth)?);
        }
        let rest = match (&left.rest, &right.rest) {
            (Some(left), Some(right)) => Some(self.merge(left, right, depth)?),
            (left, right) => left.clone().or(right.clone()),
        };
        let counts_properties = left.counts_properties || right.counts_properties;
        self.constrain(Constraints { own: left.own + right.own, places, rest, counts_properties })
    }

    fn each(&mut self, list: &'a Value, read: Read<'a>) -> Result<Vec<Shared<'a>>, Error> {
        items(list).map(|item| read(self, item)).collect()
    }

    fn alternatives(&mut self, list: &'a Value, read: Read<'a>) -> Result<Shared<'a>, Error> {
        let options = self.each(list, read)?;
        self.one_of(options)
    }

    fn one_of(&mut self, mut options: Vec<Shared<'a>>) -> Result<Shared<'a>, Error> {
        if options.len() == 1 {
            return Ok(options.remove(0));
        }
        self.keep(1 + options.iter().map(|option| option.nodes).sum::<usize>(), Form::Alternatives(options))
    }

    fn constrain(&mut self, constraints: Constraints<'a>) -> Result<Shared<'a>, Error> {
        let width = constraints.places.len();
        if width > MAX_PROPERTIES {
            return Err(too_large(format!("one value has over {MAX_PROPERTIES} properties or listed items")));
        }
        if constraints.counts_properties && width > MAX_COUNTED_PROPERTIES {
            let limit =
                format!("minProperties and maxProperties are enforced for at most {MAX_COUNTED_PROPERTIES} properties");
            return Err(too_large(limit));
        }
        let pairs = width.pow(if constraints.counts_properties { 3 } else { 2 });
        let mut nodes = 1 + constraints.own + pairs / PAIRS_A_NODE;
        let rest = constraints.rest.as_ref().map_or(0, |rest| rest.nodes);
        for (place, outline) in &constraints.places {
            // A name that is only required has the schema of the rest.
            nodes += 1 + if matches!(outline.form, Form::Any) { rest } else { outline.nodes };
            if let Place::Property(name) = place {
                nodes += text_nodes(name)?;
            }
        }
        self.keep(nodes + rest, Form::Constraints(constraints))
    }

    fn keep(&mut self, nodes: usize, form: Form<'a>) -> Result<Shared<'a>, Error> {
        if nodes > MAX_NODES {
            return Err(too_large(format!("it expands to over {MAX_NODES} nodes")));
        }
        self.copy(1).map(|()| Rc::new(Outline { nodes, form }))
    }

    fn copy(&mut self, nodes: usize) -> Result<(), Error> {
        self.copied += nodes;
        if self.copied > MAX_COPIED_NODES {
            return Err(too_large(format!("merging its keywords copies over {MAX_COPIED_NODES} nodes")));
        }
        Ok(())
    }
}

type Read<'a> = fn(&mut Merger<'a>, &'a Value) -> Result<Shared<'a>, Error>;

/// Whether a keyword constrains the value itself. An unknown one may.
fn is_constraint(keyword: &str) -> bool {
    const APPLICATORS: [&str; 6] = ["allOf", "anyOf", "oneOf", "$ref", "const", "enum"];
    !is_annotation(keyword) && !APPLICATORS.contains(&keyword)
}

fn is_annotation(keyword: &str) -> bool {
    const NAMES: [&str; 5] = ["$defs", "definitions", "$schema", "$id", "$anchor"];
    const NOTES: [&str; 5] = ["$comment", "title", "description", "default", "examples"];
    NAMES.contains(&keyword) || NOTES.contains(&keyword) || keyword == "x-guidance"
}

fn has_siblings(keywords: &Map<String, Value>) -> bool {
    keywords.keys().filter(|keyword| !is_annotation(keyword)).count() > 1
}

fn text_nodes(text: &str) -> Result<usize, Error> {
    if text.len() > MAX_CONSTANT_BYTES {
        return Err(too_large(format!("a name or a constant is over {MAX_CONSTANT_BYTES} bytes")));
    }
    Ok(text.len() / TEXT_BYTES_A_NODE)
}

fn pattern_nodes(pattern: Option<&str>) -> Result<usize, Error> {
    let Some(pattern) = pattern else { return Ok(0) };
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(too_large(format!("a pattern is over {MAX_PATTERN_BYTES} bytes")));
    }
    Ok(NODES_A_PATTERN + pattern.len())
}
