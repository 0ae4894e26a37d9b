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
    number_and_cipher: [u32; 2],
    key_size: u32,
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
    /// Before Linux 5.16, a device that has a key takes no discards. With no cipher, the key does nothing else.
    fn new(flags: u32, discards: bool) -> Status {
        let key_size = if discards { 0 } else { 1 };
        Status {
            device: 0,
            inode: 0,
            geometry: [0; 3],
            number_and_cipher: [0; 2],
            key_size,
            flags,
            names_and_keys: [0; 22],
        }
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
    let mut status = Status::new(0, true);
    // SAFETY: LOOP_GET_STATUS64 writes one `loop_info64`, which `status` is laid out as.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), 0x4c05, ptr::from_mut(&mut status)) })?;
    Ok(status)
}

pub fn set_flags(device: &File, flags: u32) -> io::Result<()> {
    set_status(device, &Status { flags, ..status(device)? })
}

fn set_status(device: &File, status: &Status) -> io::Result<()> {
    // SAFETY: LOOP_SET_STATUS64 reads one `loop_info64`, which outlives the call.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), 0x4c04, ptr::from_ref(status)) }).map(drop)
}

/// Ties `device` to `image`, read-only if that was opened so.
pub fn configure(device: &File, image: &File, flags: u32, discards: bool) -> io::Result<()> {
    let fd = image.as_raw_fd().cast_unsigned();
    // The sector size is fixed, so that an image looks the same on every disk.
    let config = Config { fd, block_size: 512, status: Status::new(flags, discards), reserved: [0; 8] };
    // SAFETY: LOOP_CONFIGURE reads one `loop_config`, which outlives the call.
    match checked(unsafe { libc::ioctl(device.as_raw_fd(), 0x4c0a, ptr::from_ref(&config)) }) {
        // Before Linux 5.8 it takes two steps.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENOTTY)) => {
            request(device, Request::SetFd, fd)?;
            set_status(device, &Status::new(flags & !DIRECT_IO, discards))
                .or_else(|error| request(device, Request::ClearFd, 0).and(Err(error)))
        }
        other => other.map(drop),
    }
}

fn checked(result: libc::c_int) -> io::Result<u32> {
    u32::try_from(result).map_err(|_| io::Error::last_os_error())
}
