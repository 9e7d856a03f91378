//! The `.scale` tensors, which multiply all of a matrix or of one expert.
//!
//! NVFP4 and F8 need them, having little range of their own. They stay when such a file is quantised again, so a tensor
//! of any format may have one.

use std::collections::HashMap;

use crate::Tensor;

/// Makes each `NAME.scale` a part of `NAME.weight`. One that has no such tensor stays in the list.
pub fn attach(tensors: &mut Vec<Tensor>) -> Result<(), String> {
    let stem = |tensor: &Tensor, ending: &str| tensor.name().strip_suffix(ending).map(str::to_owned);
    let mut loose: HashMap<String, Tensor> =
        tensors.iter().filter_map(|tensor| Some((stem(tensor, ".scale")?, tensor.clone()))).collect();
    for tensor in tensors.iter_mut() {
        if let Some(scales) = stem(tensor, ".weight").and_then(|stem| loose.remove(&stem)) {
            tensor.set_scales(read(&scales, tensor)?);
        }
    }
    tensors.retain(|tensor| stem(tensor, ".scale").is_none_or(|stem| loose.contains_key(&stem)));
    Ok(())
}

fn read(scales: &Tensor, weights: &Tensor) -> Result<Vec<f32>, String> {
    let (name, count) = (scales.name(), scales.dims().iter().product::<usize>());
    let matrices: usize = weights.dims().iter().skip(2).product();
    if count != matrices {
        return Err(format!("tensor {name} has {count} values, but needs {matrices}: one for each matrix or expert"));
    }
    let values = scales.decode();
    match values.iter().find(|value| !value.is_finite()) {
        Some(value) => Err(format!("tensor {name} holds {value}, which cannot be a scale")),
        None => Ok(values),
    }
}
