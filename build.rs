//! Compiles `proto/*.proto` without `protoc`, and records the commit being built.
//!
//! `$OUT_DIR/proto.rs` declares the modules `NAME` and `NAME_grpc` for each file. The library, the integration tests
//! and the benchmarks all `include!` it.

use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use protobuf::Message;
use protobuf::reflect::{FieldDescriptor, MessageDescriptor, RuntimeFieldType, RuntimeType};
use protobuf_codegen::{Codegen, Customize, CustomizeCallback};
use protobuf2::Message as _;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const PROTO_DIR: &str = "proto";

/// Functions of gRPC that the program replaces, in src/agent/process.rs and src/agent/process/grpc_clock.rs.
const WRAPPED: [&str; 3] = [
    "gpr_cpu_num_cores",
    "_ZN4absl12lts_202301257CondVar15WaitWithTimeoutEPNS0_5MutexENS0_8DurationE",
    "_ZN4absl12lts_2023012524synchronization_internal6Waiter4WaitENS1_13KernelTimeoutE",
];

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed={PROTO_DIR}");
    println!("cargo::rustc-env=BERTH_COMMIT={}", commit().as_deref().unwrap_or("unknown"));
    for symbol in WRAPPED {
        println!("cargo::rustc-link-arg-bins=-Wl,--wrap={symbol}");
    }
    drop_unwind_tables()?;

    let out = PathBuf::from(env::var("OUT_DIR")?);
    let generated = out.join("generated");
    if generated.exists() {
        fs::remove_dir_all(&generated)?;
    }
    fs::create_dir(&generated)?;

    let inputs = files(Path::new(PROTO_DIR), "proto")?;
    // The lite runtime has no reflection, which would cost several hundred KiB of firmware.
    let lite = Customize::default().lite_runtime(true).gen_mod_rs(false);
    let mut codegen = Codegen::new();
    codegen.pure().include(PROTO_DIR).inputs(&inputs).customize(lite).customize_callback(ControlApi);
    codegen.out_dir(&generated).run()?;
    write_stubs(&inputs, &generated)?;
    hide_requests(&generated.join("csi.rs"))?;
    guard_stubs(&generated)?;

    let mut index = SERIALIZE_OPTIONAL.to_owned();
    for file in files(&generated, "rs")? {
        let module = file.file_stem().unwrap_or_default().to_string_lossy();
        writeln!(
            index,
            "#[allow(renamed_and_removed_lints, unused, clippy::all, clippy::pedantic, clippy::restriction)]"
        )?;
        writeln!(index, "#[path = {file:?}]\npub mod {module};")?;
    }
    Ok(fs::write(out.join("proto.rs"), index)?)
}

/// A panic aborts and gRPC catches no exception, so only a debugger would read these 900 KiB.
fn drop_unwind_tables() -> Result<()> {
    const SCRIPT: &str = "packaging/no-unwind-tables.ld";
    println!("cargo::rerun-if-changed={SCRIPT}");
    let is_for_shipping = env::var("PROFILE")? == "release" && env::var("DEBUG")? == "false";
    // These linkers do not know the script's INSERT.
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    if is_for_shipping && !["mold", "gold", "wild"].iter().any(|linker| flags.contains(linker)) {
        println!("cargo::rustc-link-arg-bins=-T{}", fs::canonicalize(SCRIPT)?.display());
    }
    Ok(())
}

/// Gives the control API ordered maps, and lets `--json` print its replies as they are.
struct ControlApi;

const SERIALIZE_OPTIONAL: &str = "
fn optional<T, S>(field: &protobuf::MessageField<T>, out: S) -> Result<S::Ok, S::Error>
where T: serde::Serialize, S: serde::Serializer { serde::Serialize::serialize(&field.0, out) }
";

impl ControlApi {
    fn attribute(message: &MessageDescriptor, attribute: &str) -> Customize {
        let is_ours = message.file_descriptor().name() == "berth.proto";
        let customize = Customize::default().btreemaps(is_ours);
        let is_reply = is_ours && !message.name().ends_with("Request");
        if is_reply && !attribute.is_empty() { customize.before(attribute) } else { customize }
    }
}

impl CustomizeCallback for ControlApi {
    fn message(&self, message: &MessageDescriptor) -> Customize {
        Self::attribute(message, "#[derive(serde::Serialize)]")
    }

    fn field(&self, field: &FieldDescriptor) -> Customize {
        let attribute = match (field.name(), field.runtime_field_type()) {
            ("token" | "mount_flags", _) => "#[serde(skip)]",
            (_, RuntimeFieldType::Singular(RuntimeType::Message(_))) => {
                r#"#[serde(serialize_with = "super::optional")]"#
            }
            _ => "",
        };
        Self::attribute(&field.containing_message(), attribute)
    }

    fn special_field(&self, message: &MessageDescriptor, _: &str) -> Customize {
        Self::attribute(message, "#[serde(skip)]")
    }
}

fn files(dir: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths.sort();
    Ok(paths)
}

/// grpcio's generator reads protobuf 2's descriptors; the bytes are the same, and its stubs suit version 3 messages.
fn write_stubs(inputs: &[PathBuf], generated: &Path) -> Result<()> {
    let parsed = protobuf_parse::Parser::new().pure().include(PROTO_DIR).inputs(inputs).parse_and_typecheck()?;
    let mut descriptors = Vec::new();
    for descriptor in &parsed.file_descriptors {
        descriptors.push(protobuf2::descriptor::FileDescriptorProto::parse_from_bytes(&descriptor.write_to_bytes()?)?);
    }
    let names: Vec<String> = parsed.relative_paths.iter().map(ToString::to_string).collect();
    for stub in grpcio_compiler::codegen::r#gen(&descriptors, &names) {
        fs::write(generated.join(stub.name), stub.content)?;
    }
    Ok(())
}

/// Sends the blocking stubs through `proto/unary.rs`, so that no reply from a plugin or etcd can cause a panic.
fn guard_stubs(generated: &Path) -> Result<()> {
    const CALL: &str = "self.client.unary_call(";
    for file in ["csi_grpc.rs", "etcd_grpc.rs"].map(|name| generated.join(name)) {
        let source = fs::read_to_string(&file)?;
        if !source.contains(CALL) {
            return Err("grpcio-compiler changed its stubs; adapt build.rs".into());
        }
        fs::write(file, source.replace(CALL, "super::unary::call(&self.client, "))?;
    }
    fs::copy(Path::new(PROTO_DIR).join("unary.rs"), generated.join("unary.rs"))?;
    Ok(())
}

/// CSI requests carry secrets. Without `Debug`, printing one is a compile error.
fn hide_requests(file: &Path) -> Result<()> {
    const DERIVE: &str = "#[derive(PartialEq,Clone,Default,Debug)]\npub struct ";
    let source = fs::read_to_string(file)?;
    let (head, structs) = source.split_once(DERIVE).ok_or("protobuf-codegen changed its derives; adapt build.rs")?;
    let mut hidden = head.to_owned();
    for rest in structs.split(DERIVE) {
        let is_request = rest.split(' ').next().is_some_and(|name| name.ends_with("Request"));
        hidden += &if is_request { DERIVE.replace(",Debug", "") } else { DERIVE.to_owned() };
        hidden += rest;
    }
    Ok(fs::write(file, hidden)?)
}

fn commit() -> Option<String> {
    let hash = match fs::read_to_string(".cargo_vcs_info.json") {
        Ok(packaged) => packaged.split_once("\"sha1\"")?.1.split('"').nth(1)?.to_owned(),
        Err(_) => checkout_commit()?,
    };
    hash.get(..9).map(str::to_owned)
}

fn checkout_commit() -> Option<String> {
    // Unpacked inside a firmware tree, the nearest repository is somebody else's.
    if !Path::new(".git").exists() {
        return None;
    }
    let branch = git(&["symbolic-ref", "-q", "HEAD"]);
    for name in ["HEAD", "logs/HEAD"].into_iter().chain(branch.as_deref()) {
        // Cargo takes a missing file for one that changes on every build.
        if let Some(path) = git(&["rev-parse", "--git-path", name]).filter(|path| Path::new(path).exists()) {
            println!("cargo::rerun-if-changed={path}");
        }
    }
    git(&["rev-parse", "HEAD"])
}

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}
