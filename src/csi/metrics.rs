//! Counts and durations of CSI calls, as Prometheus text.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::time::Duration;

use parking_lot::Mutex;

use crate::model::{Code, Op, PluginName};

/// Upper bounds in seconds, from a local bind mount to the format of a large disk.
const BUCKETS: [f64; 7] = [0.005, 0.025, 0.1, 0.5, 2.5, 15.0, 120.0];

#[derive(Default)]
struct Series {
    by_code: [u64; Code::ALL.len()],
    within: [u64; BUCKETS.len()],
    total: Duration,
}

#[derive(Default)]
pub struct CallMetrics(Mutex<BTreeMap<(PluginName, Op), Series>>);

impl CallMetrics {
    pub fn record(&self, plugin: &PluginName, op: Op, code: Code, took: Duration) {
        let mut all = self.0.lock();
        let series = all.entry((plugin.clone(), op)).or_default();
        series.by_code[code as usize] += 1;
        series.total = series.total.saturating_add(took);
        for (count, bound) in series.within.iter_mut().zip(BUCKETS) {
            *count += u64::from(took.as_secs_f64() <= bound);
        }
    }

    pub fn render(&self, out: &mut String) {
        // Writing to a string cannot fail.
        let _ = self.write(out);
    }

    /// No label needs escaping: a name has neither quotes nor backslashes.
    fn write(&self, out: &mut String) -> fmt::Result {
        const CALLS: &str = "berth_csi_calls_total";
        const SECONDS: &str = "berth_csi_call_duration_seconds";
        let all = self.0.lock();
        let labels = |(plugin, op): &(PluginName, Op)| format!("plugin=\"{plugin}\",rpc=\"{op}\"");
        writeln!(out, "# HELP {CALLS} CSI calls that have ended, by gRPC status.\n# TYPE {CALLS} counter")?;
        for (key, series) in all.iter() {
            for (code, count) in Code::ALL.iter().zip(series.by_code).filter(|(_, count)| *count > 0) {
                writeln!(out, "{CALLS}{{{},code=\"{code}\"}} {count}", labels(key))?;
            }
        }
        writeln!(out, "# HELP {SECONDS} How long CSI calls took.\n# TYPE {SECONDS} histogram")?;
        for (key, series) in all.iter() {
            let (labels, count) = (labels(key), series.by_code.iter().sum::<u64>());
            for (bound, within) in BUCKETS.iter().zip(series.within) {
                writeln!(out, "{SECONDS}_bucket{{{labels},le=\"{bound}\"}} {within}")?;
            }
            writeln!(out, "{SECONDS}_bucket{{{labels},le=\"+Inf\"}} {count}")?;
            writeln!(out, "{SECONDS}_sum{{{labels}}} {}", series.total.as_secs_f64())?;
            writeln!(out, "{SECONDS}_count{{{labels}}} {count}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_cumulative_and_codes_are_apart() {
        let (metrics, mut text) = (CallMetrics::default(), String::new());
        metrics.record(&PluginName::local(), Op::Stage, Code::Ok, Duration::from_millis(250));
        metrics.record(&PluginName::local(), Op::Stage, Code::Aborted, Duration::from_secs(200));
        metrics.render(&mut text);
        let labels = r#"plugin="local",rpc="NodeStageVolume""#;
        for (metric, rest) in [
            ("calls_total", r#",code="ABORTED"} 1"#),
            ("call_duration_seconds_bucket", r#",le="0.1"} 0"#),
            ("call_duration_seconds_bucket", r#",le="120"} 1"#),
            ("call_duration_seconds_bucket", r#",le="+Inf"} 2"#),
            ("call_duration_seconds_sum", "} 200.25"),
        ] {
            assert!(text.contains(&format!("berth_csi_{metric}{{{labels}{rest}\n")), "{text}");
        }
    }
}
