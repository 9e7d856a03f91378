//! llama.cpp's flags that mean something else here.

use anyhow::Result;
use clap::Args;
use pronghorn_model::Model;

use super::budgets::Budgets;
use super::chat::Switch;
use crate::device::{DeviceFlags, TablePlace};
use crate::flags::count;

#[derive(Args)]
#[command(next_help_heading = "As in llama.cpp")]
pub struct Compatible {
    /// An upper bound on -ub
    #[arg(short, long, value_name = "N", value_parser = count(1 << 30), env = "LLAMA_ARG_BATCH")]
    batch_size: Option<usize>,
    /// on is --ngram-table disk
    #[arg(long, alias = "lzm", value_enum, env = "LLAMA_ARG_LAZY_MODE")]
    lazy_mode: Option<Switch>,
    #[command(flatten)]
    budgets: Budgets,
}

impl Compatible {
    /// What can be said before the model is known.
    pub fn check(&self) -> Result<()> {
        self.budgets.check()
    }

    pub fn apply(&self, device: &mut DeviceFlags, model: &Model) -> Result<()> {
        if self.lazy_mode == Some(Switch::On) {
            device.ngram_table.get_or_insert(TablePlace::Disk);
        }
        self.budgets.apply(device, model)?;
        device.batch_bound = self.batch_size;
        Ok(())
    }
}
