//! Compares acquisition policies on a recorded spot market.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use schedhost_compat::availability;
use schedhost_core::{dollars, format_duration};
use schedhost_sandbox::{AcquisitionPlugin, PlacementPlugin, Plugin};
use schedhost_sim::market::{self, Bill, Scenario};
use serde_json::{Map, Value, json};

use crate::{
    args::{plugins::PluginFlag, simulate::Simulate},
    output::{
        format, json,
        terminal::{print, warn},
    },
};

const COLUMNS: [&str; 8] =
    ["PLUGIN", "COST", "DEADLINE", "FINISHED", "SPOT", "ON DEMAND", "MOVES", "REVOCATIONS"];

pub fn compare(args: &Simulate, file: &Path, plugins: &[Plugin], placement: &Plugin) -> Result<()> {
    let Simulate { contenders, market, .. } = args;
    let policies = contenders.0.iter().zip(plugins);
    let policies: Vec<_> = policies
        .map(|(contender, code)| AcquisitionPlugin::start(code, &contender.settings))
        .try_collect()?;

    let trace = availability::read(file)?;
    let scenario = Scenario {
        tick: trace.tick,
        counts: &trace.counts,
        start_tick: market.start_tick.unwrap_or(0),
        instances: market.instances.unwrap_or(1),
        work: market.work.context("give --work")?,
        deadline: market.deadline.context("give --deadline")?,
        changeover: market.changeover.context("give --changeover")?,
        spot_price: market.spot_price.context("give --spot-price")?,
        on_demand_price: market.on_demand_price.context("give --on-demand-price")?,
    };
    scenario.check().map_err(|misfit| anyhow!("{}: {misfit}", file.display()))?;
    let least = scenario.work + scenario.changeover;
    let deadline = scenario.effective_deadline();
    if least > deadline {
        warn(format_args!(
            "no policy can meet a deadline of {}: the work and one changeover take {}",
            format_duration(deadline),
            format_duration(least)
        ));
    }

    let run = |(contender, policy)| -> Result<(&PluginFlag, Bill)> {
        let bill = market::run(&scenario, PlacementPlugin::start(placement, &Map::new())?, policy)
            .map_err(|(at, error)| {
                anyhow!("{} into the window, plugin {contender} {error}", format_duration(at))
            })?;
        Ok((contender, bill))
    };
    let results: Vec<_> = contenders.0.iter().zip(policies).map(run).try_collect()?;
    for (contender, bill) in &results {
        bill.remarks.iter().for_each(|text| warn(format_args!("{contender}, of the job: {text}")));
    }
    if !args.format.json {
        let rows = results.iter().map(|(contender, bill)| row(contender, bill, &scenario));
        return Ok(print(format::table(COLUMNS, rows))?);
    }
    let documents = results.iter().map(|(contender, bill)| result(contender, bill));
    Ok(json::print(&json!({
        "tick_s": scenario.tick.as_secs_f64(),
        "deadline_s": deadline.as_secs_f64(),
        "instances": scenario.instances,
        "results": documents.collect::<Value>(),
    }))?)
}

fn result(contender: &PluginFlag, bill: &Bill) -> Value {
    json!({
        "plugin": contender.name,
        "settings": contender.settings,
        "cost_usd": bill.cost,
        "met_deadline": bill.met_deadline,
        "finish_s": bill.finished.map(|time| time.as_secs_f64()),
        "spot_ticks": bill.spot_ticks,
        "on_demand_ticks": bill.on_demand_ticks,
        "changeovers": bill.changeovers,
        "revocations": bill.revocations,
        "remarks": bill.remarks,
    })
}

fn row(contender: &PluginFlag, bill: &Bill, scenario: &Scenario) -> [String; 8] {
    let hours = |ticks: u64| format!("{:.1}h", ticks as f64 * scenario.tick.as_secs_f64() / 3600.0);
    [
        contender.to_string(),
        dollars(bill.cost),
        if bill.met_deadline { "met" } else { "missed" }.into(),
        bill.finished.map_or("never".into(), format_duration),
        hours(bill.spot_ticks),
        hours(bill.on_demand_ticks),
        bill.changeovers.to_string(),
        bill.revocations.to_string(),
    ]
}
