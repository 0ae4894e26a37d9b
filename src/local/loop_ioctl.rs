//! The loop driver's ioctls, as in loop(4) and `<linux/loop.h>`.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr;

pub const READ_ONLY: u32 = 1;
pub const AUTOCLEAR: u32 = 4;
pub const DIRECT_IO: u32 = 16;

/// `struct loop_info64`
#[repr(C)]
pub struct Status {
    pub device: u64,
    pub inode: u64,
    geometry: [u64; 3],
    number_and_encryption: [u32; 3],
    pub flags: u32,
    names_and_keys: [u64; 22],
}

/// `struct loop_config`
#[repr(C)]
struct Config {
    fd: u32,
    block_size: u32,
    status: Status,
    reserved: [u64; 8],
}

const _: () = assert!(size_of::<Status>() == 232 && size_of::<Config>() == 304);

impl Status {
    fn with_flags(flags: u32) -> Status {
        Status { device: 0, inode: 0, geometry: [0; 3], number_and_encryption: [0; 3], flags, names_and_keys: [0; 22] }
    }
}

/// The requests whose argument is a plain number.
#[derive(Clone, Copy)]
pub enum Request {
    SetFd = 0x4c00,
    ClearFd = 0x4c01,
    SetCapacity = 0x4c07,
    Add = 0x4c80,
    Remove = 0x4c81,
    GetFree = 0x4c82,
}

pub fn request(file: &File, request: Request, argument: u32) -> io::Result<u32> {
    // SAFETY: the descriptor is open, and none of these requests takes its argument for a pointer.
    checked(unsafe { libc::ioctl(file.as_raw_fd(), request as _, libc::c_ulong::from(argument)) })
}

pub fn status(device: &File) -> io::Result<Status> {
    let mut status = Status::with_flags(0);
    // SAFETY: LOOP_GET_STATUS64 writes one `loop_info64`, which `status` is laid out as.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), 0x4c05, ptr::from_mut(&mut status)) })?;
    Ok(status)
}

pub fn set_flags(device: &File, flags: u32) -> io::Result<()> {
    // SAFETY: LOOP_SET_STATUS64 reads one `loop_info64`, which outlives the call.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), 0x4c04, ptr::from_ref(&Status::with_flags(flags))) }).map(drop)
}

/// Ties `device` to `image`, read-only if that was opened so.
pub fn configure(device: &File, image: &File, flags: u32) -> io::Result<()> {
    let fd = image.as_raw_fd().cast_unsigned();
    // The sector size is fixed, so that an image looks the same on every disk.
    let config = Config { fd, block_size: 512, status: Status::with_flags(flags), reserved: [0; 8] };
    // SAFETY: LOOP_CONFIGURE reads one `loop_config`, which outlives the call.
    match checked(unsafe { libc::ioctl(device.as_raw_fd(), 0x4c0a, ptr::from_ref(&config)) }) {
        // Before Linux 5.8 it takes two steps.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENOTTY)) => {
            request(device, Request::SetFd, fd)?;
            set_flags(device, flags & !DIRECT_IO).or_else(|error| request(device, Request::ClearFd, 0).and(Err(error)))
        }
        other => other.map(drop),
    }
}

fn checked(result: libc::c_int) -> io::Result<u32> {
    u32::try_from(result).map_err(|_| io::Error::last_os_error())
}
