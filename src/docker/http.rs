//! As much of HTTP/1.1 as a plugin needs: requests with a bounded body, and replies in JSON.

use std::io::{self, BufRead, Read};

use crate::limits::{DOCKER_BODY_BYTES, DOCKER_HEAD_BYTES, DOCKER_HEADERS};

#[derive(Debug, PartialEq, Eq)]
pub struct Request {
    pub path: String,
    pub body: Vec<u8>,
    pub keep_alive: bool,
}

/// After any of these, the start of the next request cannot be found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadError {
    /// The connection ended or timed out.
    Incomplete,
    Malformed,
    NotPost,
    TooLarge,
}

impl From<io::Error> for ReadError {
    fn from(_: io::Error) -> Self {
        Self::Incomplete
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Ok,
    BadRequest,
    NotFound,
    TooLarge,
    Failed,
}

enum Framing {
    Length(u64),
    Chunked,
}

/// Takes exactly one request from `input`.
pub fn read_request(input: &mut dyn BufRead) -> Result<Request, ReadError> {
    let head = read_to_empty_line(input)?;
    let mut headers = [httparse::EMPTY_HEADER; DOCKER_HEADERS];
    let mut parsed = httparse::Request::new(&mut headers);
    match parsed.parse(&head) {
        Ok(httparse::Status::Complete(_)) if parsed.method == Some("POST") => {}
        Ok(httparse::Status::Complete(_)) => return Err(ReadError::NotPost),
        Err(httparse::Error::TooManyHeaders) => return Err(ReadError::TooLarge),
        _ => return Err(ReadError::Malformed),
    }
    let mut body = Vec::new();
    match framing(parsed.headers)? {
        Framing::Length(length) => read_more(input, length, &mut body)?,
        Framing::Chunked => read_chunks(input, &mut body)?,
    }
    let closes = values(parsed.headers, "connection").any(|value| value.eq_ignore_ascii_case(b"close"));
    Ok(Request { path: parsed.path.unwrap_or_default().into(), body, keep_alive: parsed.version == Some(1) && !closes })
}

/// Head and body in one piece, so that the client reads all of the reply or none of it.
pub fn reply(status: Status, json: &str) -> Vec<u8> {
    let status = match status {
        Status::Ok => "200 OK",
        Status::BadRequest => "400 Bad Request",
        Status::NotFound => "404 Not Found",
        Status::TooLarge => "413 Content Too Large",
        Status::Failed => "500 Internal Server Error",
    };
    let (kind, length) = ("application/vnd.docker.plugins.v1.2+json", json.len());
    format!("HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\n\r\n{json}").into_bytes()
}

fn values<'a>(headers: &'a [httparse::Header], name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value.trim_ascii())
}

fn framing(headers: &[httparse::Header]) -> Result<Framing, ReadError> {
    let lengths: Vec<_> = values(headers, "content-length").collect();
    let codings: Vec<_> = values(headers, "transfer-encoding").collect();
    match (&lengths[..], &codings[..]) {
        ([], []) => Ok(Framing::Length(0)),
        ([digits], []) if !digits.is_empty() && digits.iter().all(u8::is_ascii_digit) => {
            String::from_utf8_lossy(digits).parse().map(Framing::Length).map_err(|_| ReadError::TooLarge)
        }
        ([], [coding]) if coding.eq_ignore_ascii_case(b"chunked") => Ok(Framing::Chunked),
        _ => Err(ReadError::Malformed),
    }
}

fn read_chunks(input: &mut dyn BufRead, body: &mut Vec<u8>) -> Result<(), ReadError> {
    loop {
        let mut line = Vec::new();
        read_line(input, &mut line)?;
        match httparse::parse_chunk_size(&line) {
            Ok(httparse::Status::Complete((_, 0))) => return read_to_empty_line(input).map(drop),
            Ok(httparse::Status::Complete((_, size))) => read_more(input, size, body)?,
            _ => return Err(ReadError::Malformed),
        }
        let mut end = [0; 2];
        input.read_exact(&mut end)?;
        if end != *b"\r\n" {
            return Err(ReadError::Malformed);
        }
    }
}

fn read_more(input: &mut dyn BufRead, length: u64, body: &mut Vec<u8>) -> Result<(), ReadError> {
    if length > (DOCKER_BODY_BYTES - body.len()) as u64 {
        return Err(ReadError::TooLarge);
    }
    let start = body.len();
    body.resize(start + length as usize, 0);
    Ok(input.read_exact(&mut body[start..])?)
}

fn read_to_empty_line(input: &mut dyn BufRead) -> Result<Vec<u8>, ReadError> {
    let mut lines = Vec::new();
    loop {
        let start = lines.len();
        read_line(input, &mut lines)?;
        if matches!(&lines[start..], b"\r\n" | b"\n") {
            return Ok(lines);
        }
    }
}

/// Adds a line to `lines`, which together may be as long as a head.
fn read_line(input: &mut dyn BufRead, lines: &mut Vec<u8>) -> Result<(), ReadError> {
    let room = DOCKER_HEAD_BYTES - lines.len();
    match input.take(room as u64).read_until(b'\n', lines)? {
        read if read > 0 && lines.ends_with(b"\n") => Ok(()),
        read if read == room => Err(ReadError::TooLarge),
        _ => Err(ReadError::Incomplete),
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;
    use crate::docker::protocol::Call;
    use crate::model::Random;

    fn read(bytes: &[u8]) -> Result<Request, ReadError> {
        read_request(&mut &*bytes)
    }

    #[test]
    fn a_body_is_framed_by_its_length_or_in_chunks() {
        let mut input = &b"POST /a HTTP/1.1\r\ncontent-LENGTH: 2 \r\n\r\n{}\
            POST /b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n1;x=y\r\n}\r\n0\r\nTrailer: z\r\n\r\n\
            POST /c HTTP/1.1\nConnection: Close\n\n\
            POST /d HTTP/1.0\r\n\r\n"[..];
        for (path, body, keep_alive) in [("/a", "{}", true), ("/b", "{}", true), ("/c", "", false), ("/d", "", false)] {
            assert_eq!(read_request(&mut input), Ok(Request { path: path.into(), body: body.into(), keep_alive }));
        }
        assert_eq!(read_request(&mut input), Err(ReadError::Incomplete));
    }

    #[test]
    fn doubtful_framing_is_refused() {
        let doubtful = [
            "Content-Length: +2",
            "Content-Length: -1",
            "Content-Length:",
            "Content-Length: 2\r\nContent-Length: 3",
            "Content-Length: 2\r\nTransfer-Encoding: chunked",
            "Transfer-Encoding: gzip",
        ];
        for headers in doubtful {
            let request = format!("POST / HTTP/1.1\r\n{headers}\r\n\r\n{{}}");
            assert_eq!(read(request.as_bytes()), Err(ReadError::Malformed), "{headers}");
        }
        assert_eq!(read(b"GET / HTTP/1.1\r\n\r\n"), Err(ReadError::NotPost));
    }

    #[test]
    fn what_is_too_large_is_refused_before_it_is_read() {
        let with = |rest: String| read(format!("POST / HTTP/1.1\r\n{rest}").as_bytes());
        let largest = with(format!("Content-Length: {DOCKER_BODY_BYTES}\r\n\r\n{}", "x".repeat(DOCKER_BODY_BYTES)));
        assert_eq!(largest.unwrap().body.len(), DOCKER_BODY_BYTES);
        let too_large = [
            format!("Content-Length: {}\r\n\r\n", DOCKER_BODY_BYTES + 1),
            format!("Content-Length: {}\r\n\r\n", "9".repeat(30)),
            format!("Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n{DOCKER_BODY_BYTES:x}\r\n"),
            "Transfer-Encoding: chunked\r\n\r\nffffffffffffffff\r\n".into(),
            format!("A: {}", "b".repeat(DOCKER_HEAD_BYTES)),
            "A: b\r\n".repeat(DOCKER_HEADERS + 1) + "\r\n",
        ];
        for rest in too_large {
            assert_eq!(with(rest), Err(ReadError::TooLarge));
        }
    }

    const SAMPLES: [&[u8]; 4] = [
        b"POST /Plugin.Activate HTTP/1.1\r\nHost: plugin\r\nContent-Length: 0\r\n\r\n",
        b"POST /VolumeDriver.Mount HTTP/1.1\r\nContent-Length: 24\r\n\r\n{\"Name\":\"data\",\"ID\":\"1\"}",
        b"POST /VolumeDriver.Create HTTP/1.0\r\nContent-Length: 35\r\n\r\n{\"Name\":\"d\",\"Opts\":{\"size\":\"1GiB\"}}",
        b"POST /VolumeDriver.Get HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n8\r\n{\"Name\":\r\n4\r\n\"d\"}\r\n0\r\n\r\n",
    ];

    const TOKENS: [&[u8]; 10] = [
        b"\r\n",
        b"\n",
        b"\r\n\r\n",
        b"\0",
        b"\xff",
        b"0",
        b"ffffffffffffffff",
        b"18446744073709551616",
        b"Content-Length: 7\r\n",
        b"Transfer-Encoding: chunked\r\n",
    ];

    fn mutant(random: &mut Random) -> Vec<u8> {
        let mut below = |bound: usize| random.number() as usize % bound;
        let mut bytes = [SAMPLES[below(SAMPLES.len())], SAMPLES[below(SAMPLES.len())]].concat();
        for _ in 0..below(5) {
            let start = below(bytes.len() + 1);
            let end = (start + below(4)).min(bytes.len());
            let new = match below(100) {
                0 => bytes[start..end].repeat(DOCKER_HEAD_BYTES / 2),
                1..35 => TOKENS[below(TOKENS.len())].to_vec(),
                35..70 => vec![below(256) as u8],
                _ => Vec::new(),
            };
            bytes.splice(start..end, new);
        }
        bytes.truncate(if below(8) == 0 { below(bytes.len() + 1) } else { bytes.len() });
        bytes
    }

    fn read_all(input: &mut dyn BufRead) -> (Vec<Request>, ReadError) {
        let mut requests = Vec::new();
        loop {
            match read_request(input) {
                Ok(request) => requests.push(request),
                Err(error) => return (requests, error),
            }
        }
    }

    /// Nothing panics, and no result depends on how the bytes arrive.
    #[test]
    fn fuzz() {
        let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
        let (seed, cases) = (number("BERTH_FUZZ_SEED", 1), number("BERTH_FUZZ_CASES", 20_000));
        let mut random = Random(seed);
        let (mut calls, mut errors) = (0, [0; 4]);
        for case in 0..cases {
            let bytes = mutant(&mut random);
            let whole = read_all(&mut &bytes[..]);
            let in_pieces = read_all(&mut BufReader::with_capacity(1 + case as usize % 9, &bytes[..]));
            assert_eq!(whole, in_pieces, "seed {seed}, case {case}: {}", bytes.escape_ascii());
            calls += whole.0.iter().filter(|it| Call::decode(&it.path, &it.body).is_ok()).count();
            errors[whole.1 as usize] += 1;
        }
        println!("{cases} cases: {calls} whole calls; incomplete, malformed, not POST, too large: {errors:?}");
        assert!(calls > 0 && !errors.contains(&0), "the mutants miss a path");
    }
}
