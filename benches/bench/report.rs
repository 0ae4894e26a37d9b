//! Takes samples, and prints figures as the rows of a Markdown table.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Bench, Result};

pub const MIB: f64 = (1 << 20) as f64;

pub fn timed(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let started = Instant::now();
    work()?;
    Ok(started.elapsed())
}

/// In milliseconds.
pub fn median(mut samples: Vec<Duration>) -> f64 {
    samples.sort();
    samples.get(samples.len() / 2).map_or(f64::NAN, |sample| sample.as_secs_f64() * 1e3)
}

/// The median of `count` samples.
pub fn sample(count: usize, take: impl FnMut(usize) -> Result<Duration>) -> Result<f64> {
    Ok(median((0..count).map(take).collect::<Result<_>>()?))
}

/// Does `job` for each number below `count`, so many at a time.
pub fn in_parallel(threads: usize, count: usize, job: &(dyn Fn(usize) -> Result<()> + Sync)) -> Result<()> {
    let next = AtomicUsize::new(0);
    let work =
        || std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|n| *n < count).try_for_each(job);
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().map_err(|_| "a worker panicked")?)
    })
}

pub fn heading(bench: &Bench) -> Result<()> {
    let (cores, kernel) = (thread::available_parallelism()?, rustix::system::uname());
    let load = std::fs::read_to_string("/proc/loadavg")?;
    println!("{cores} cores, Linux {}, load {}", kernel.release().to_string_lossy(), &load[..4]);
    println!("plugin: {}", bench.plugin_command.as_deref().unwrap_or("no hostpathplugin on the PATH, and no --plugin"));
    println!("Nomad: {}", bench.nomad.as_ref().map_or("left out".into(), |path| path.display().to_string()));
    if bench.is_quick || cfg!(debug_assertions) {
        println!("A quick run or a debug build: do not quote these figures.");
    }
    println!("\n| Measure | berth | Against | Ratio | Nomad | Target |\n|---|---|---|---|---|---|");
    Ok(())
}

struct Figure(f64, &'static str);

impl fmt::Display for Figure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let decimals = if self.0 >= 100.0 || self.0.fract() == 0.0 { 0 } else { 1 + usize::from(self.0 < 10.0) };
        out.write_str(format!("{:.decimals$} {}", self.0, self.1).trim_end())
    }
}

#[must_use]
pub struct Row {
    measure: String,
    berth: Figure,
    against: Option<(&'static str, f64)>,
    nomad: Option<f64>,
    target: Option<(String, bool)>,
}

impl Row {
    pub fn new(measure: impl Into<String>, berth: f64, unit: &'static str) -> Self {
        Self { measure: measure.into(), berth: Figure(berth, unit), against: None, nomad: None, target: None }
    }

    pub fn against(self, what: &'static str, value: f64) -> Self {
        Self { against: Some((what, value)), ..self }
    }

    pub fn nomad(self, nomad: Option<f64>) -> Self {
        Self { nomad, ..self }
    }

    pub fn at_most(self, limit: f64) -> Self {
        Self { target: Some((format!("at most {}", Figure(limit, self.berth.1)), self.berth.0 <= limit)), ..self }
    }

    pub fn ratio_at_most(self, limit: f64) -> Self {
        let target = self.against.map(|(_, base)| (format!("at most {limit} x"), self.berth.0 <= base * limit));
        Self { target, ..self }
    }

    pub fn sooner_than_nomad(self, factor: f64) -> Self {
        let target = self.nomad.map(|nomad| (format!("{factor} x sooner than Nomad"), self.berth.0 * factor <= nomad));
        Self { target, ..self }
    }

    pub fn print(self) {
        let Figure(berth, unit) = self.berth;
        let cells = [
            self.against.map(|(what, base)| format!("{what}: {}", Figure(base, unit))),
            self.against.map(|(_, base)| format!("{:.2}", berth / base)),
            self.nomad.map(|nomad| format!("{} ({:.1} x)", Figure(nomad, unit), nomad / berth)),
            self.target.map(|(target, is_met)| format!("{target}: {}", if is_met { "met" } else { "MISSED" })),
        ];
        println!("| {} | {} | {} |", self.measure, self.berth, cells.map(Option::unwrap_or_default).join(" | "));
    }
}
