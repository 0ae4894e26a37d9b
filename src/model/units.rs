//! Sizes, durations and times, as people write and read them.

use std::fmt::Write;
use std::time::Duration;

use super::{Invalid, quoted};
use crate::limits;

const PREFIXES: [char; 6] = ['K', 'M', 'G', 'T', 'P', 'E'];
const SECOND: u128 = 1_000_000_000;

/// Splits `text` after the number at its start.
fn split_number(text: &str) -> (&str, &str) {
    text.split_at(text.find(|next: char| !next.is_ascii_digit() && next != '.').unwrap_or(text.len()))
}

/// A decimal number times `unit`, rounded down and saturating. `None` if it is not a number.
fn scale(number: &str, unit: u128) -> Option<u128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') || whole.len() + fraction.len() == 0 {
        return None;
    }
    let value = |digit: u8| u128::from(digit - b'0');
    let whole = whole.bytes().fold(0u128, |sum, digit| sum.saturating_mul(10).saturating_add(value(digit)));
    let fraction = fraction.bytes().rev().fold(0, |carry, digit| (value(digit) * unit + carry) / 10);
    Some(whole.saturating_mul(unit).saturating_add(fraction))
}

fn bytes_per(unit: &str) -> Option<u128> {
    let unit = unit.to_ascii_uppercase();
    let unit = unit.strip_suffix('B').unwrap_or(&unit);
    if unit.is_empty() {
        return Some(1);
    }
    let (prefix, base) = unit.strip_suffix('I').map_or((unit, 1000u128), |prefix| (prefix, 1024));
    (1..).zip(PREFIXES).find(|(_, forwarded)| prefix.chars().eq([*forwarded])).map(|(power, _)| base.pow(power))
}

/// `1048576`, `64MiB`, `64Mi` and `1.5GiB` are binary; `10GB` and `10G` are decimal. Part of a byte is dropped.
pub fn parse_size(text: &str) -> Result<u64, Invalid> {
    let (number, unit) = split_number(text.trim());
    // Some programs write every JSON number with a point.
    let number = number.strip_suffix(".0").unwrap_or(number);
    // A fraction of single bytes is a forgotten unit, or a thousands separator.
    let unit = bytes_per(unit.trim_start()).filter(|unit| *unit > 1 || !number.contains('.'));
    let bytes = unit.and_then(|unit| scale(number, unit)).ok_or_else(|| {
        Invalid(format!("{} is not a size: write bytes, or a number and a unit, as in 1.5GiB or 10GB", quoted(text)))
    })?;
    u64::try_from(bytes)
        .ok()
        .filter(|bytes| *bytes <= limits::SIZE_BYTES)
        .ok_or_else(|| Invalid(format!("{} is too large: a size must be below 8EiB", quoted(text))))
}

/// In binary units, with up to two decimals: `64MiB`, `9.31GiB`.
pub fn format_size(bytes: u64) -> String {
    let hundredths = |power: u32| (u128::from(bytes) * 200 / 1024u128.pow(power)).div_ceil(2);
    let Some((power, prefix)) = (1..).zip(PREFIXES).take_while(|(power, _)| hundredths(power - 1) >= 102_400).last()
    else {
        return format!("{bytes}B");
    };
    let number = format!("{}.{:02}", hundredths(power) / 100, hundredths(power) % 100);
    format!("{}{prefix}iB", number.trim_end_matches('0').trim_end_matches('.'))
}

fn nanoseconds_per(unit: &str) -> Option<u128> {
    Some(match unit.to_ascii_lowercase().as_str() {
        "ns" => 1,
        "us" | "µs" => 1_000,
        "ms" => 1_000_000,
        "s" | "sec" | "second" | "seconds" => SECOND,
        "m" | "min" | "minute" | "minutes" => 60 * SECOND,
        "h" | "hour" | "hours" => 3600 * SECOND,
        "d" | "day" | "days" => 86_400 * SECOND,
        _ => return None,
    })
}

fn nanoseconds_in(mut text: &str) -> Option<u128> {
    let mut total = 0u128;
    loop {
        let (number, rest) = split_number(text);
        let rest = rest.trim_start();
        let (unit, rest) = rest.split_at(rest.find(|next: char| !next.is_alphabetic()).unwrap_or(rest.len()));
        total = total.saturating_add(scale(number, nanoseconds_per(unit)?)?);
        text = rest.trim_start();
        if text.is_empty() {
            return Some(total);
        }
    }
}

/// `300ms`, `1.5s`, `2m`, `1h30m`, `7d` or `0`. The result can be added to any `Instant`.
pub fn parse_duration(text: &str) -> Result<Duration, Invalid> {
    let nanoseconds = if text.trim() == "0" { Some(0) } else { nanoseconds_in(text.trim()) };
    let nanoseconds = nanoseconds.ok_or_else(|| {
        Invalid(format!("{} is not a duration: write a number and a unit, as in 300ms, 10s or 1h30m", quoted(text)))
    })?;
    u64::try_from(nanoseconds).ok().map(Duration::from_nanos).filter(|time| *time <= limits::DURATION).ok_or_else(
        || Invalid(format!("{} is too long: the limit is {}", quoted(text), format_duration(limits::DURATION))),
    )
}

/// To the millisecond, in the form that [`parse_duration`] reads.
pub fn format_duration(duration: Duration) -> String {
    let (mut seconds, milliseconds) = (duration.as_secs(), duration.subsec_millis());
    if seconds == 0 {
        return if milliseconds == 0 { "0s".into() } else { format!("{milliseconds}ms") };
    }
    let mut text = String::new();
    for (length, unit) in [(86_400, 'd'), (3600, 'h'), (60, 'm')] {
        if seconds >= length {
            let _ = write!(text, "{}{unit}", seconds / length);
            seconds %= length;
        }
    }
    if seconds > 0 || milliseconds > 0 {
        text += format!("{seconds}.{milliseconds:03}").trim_end_matches('0').trim_end_matches('.');
        text += "s";
    }
    text
}

/// RFC 3339 has four digits for the year, so times outside them count as its first or last.
const YEAR_0: i64 = -62_167_219_200;
const YEAR_10_000: i64 = 253_402_300_800;

/// The year, month and day, in UTC, of seconds since 1970.
pub fn civil_date(seconds: i64) -> (i64, i64, i64) {
    const DAYS_IN_400_YEARS: i64 = 146_097;
    let days = (seconds.clamp(YEAR_0, YEAR_10_000 - 1) - YEAR_0) / 86_400;
    let (mut year, mut day) = (days / DAYS_IN_400_YEARS * 400, days % DAYS_IN_400_YEARS);
    let leap_days = |year: i64| i64::from(year % 4 == 0 && (year % 100 != 0 || year % 400 == 0));
    while day >= 365 + leap_days(year) {
        day -= 365 + leap_days(year);
        year += 1;
    }
    let mut month = 1;
    for length in [31, 28 + leap_days(year), 31, 30, 31, 30, 31, 31, 30, 31, 30] {
        if day < length {
            break;
        }
        day -= length;
        month += 1;
    }
    (year, month, day + 1)
}

/// Seconds since 1970 in RFC 3339.
pub fn format_timestamp(seconds: i64) -> String {
    let (year, month, day) = civil_date(seconds);
    let time = seconds.clamp(YEAR_0, YEAR_10_000 - 1).rem_euclid(86_400);
    format!("{year:04}-{month:02}-{day:02}T{:02}:{:02}:{:02}Z", time / 3600, time / 60 % 60, time % 60)
}

/// The same as part of a name: `20260101T120000Z`.
pub fn compact_timestamp(seconds: i64) -> String {
    format_timestamp(seconds).replace(['-', ':'], "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_exact_in_any_case_and_spacing() {
        for (text, bytes) in [
            ("1048576", 1 << 20),
            ("1048576.0", 1 << 20),
            ("64Mi", 64 << 20),
            (" 64 mib\r", 64 << 20),
            ("1.5GiB", 3 << 29),
            (".5k", 500),
            ("10\u{a0}GB", 10_000_000_000),
            ("8.2G", 8_200_000_000),
            ("0.1KiB", 102),
            ("9007199254740993B", (1 << 53) + 1),
            ("7.99999999999999999999999999999999999999999EiB", i64::MAX as u64),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn doubtful_sizes_are_refused() {
        for text in
            ["", ".", "G", "-1", "1.000", "1,5G", "1.2.3G", "1e3", "1iB", "1 0G", "1GiBs", "8EiB", &"9".repeat(99)]
        {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_shown_in_the_largest_unit() {
        let shown = [0, 1023, 1024, 3 << 29, 10_000_000_000, (1 << 30) - 1, 100 << 20, u64::MAX].map(format_size);
        assert_eq!(shown, ["0B", "1023B", "1KiB", "1.5GiB", "9.31GiB", "1GiB", "100MiB", "16EiB"]);
    }

    #[test]
    fn durations_are_read_as_they_are_shown() {
        for (text, milliseconds) in
            [("0s", 0), ("300ms", 300), ("1.5s", 1500), ("10s", 10_000), ("1h30m", 5_400_000), ("1d0.01s", 86_400_010)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(milliseconds)));
            assert_eq!(format_duration(Duration::from_millis(milliseconds)), text);
        }
        assert_eq!(parse_duration(" 1 H 30 Min "), parse_duration("90m"));
        for text in ["", "10", "s", "-1s", "1h30", "1y", "3651d", &format!("{}h", "9".repeat(99))] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn every_time_has_a_timestamp() {
        for (seconds, text) in [
            (0, "1970-01-01T00:00:00Z"),
            (-1, "1969-12-31T23:59:59Z"),
            (951_782_400, "2000-02-29T00:00:00Z"),
            (4_107_542_400, "2100-03-01T00:00:00Z"),
            (i64::MIN, "0000-01-01T00:00:00Z"),
            (i64::MAX, "9999-12-31T23:59:59Z"),
        ] {
            assert_eq!(format_timestamp(seconds), text);
        }
    }
}
