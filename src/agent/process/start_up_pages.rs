//! Unmaps the pages of the program and its libraries that were read for the start.
//!
//! Symbol tables, relocations and the code that parses flags and config are not needed again. The kernel can reclaim an
//! unmapped page at once, and maps any other again from the page cache when it is next used.

use std::ffi::{c_int, c_void};

use crate::limits;

/// Unmaps them a second time after the first messages, whose work makes the libraries look up their symbols.
pub struct StartUpPages {
    messages: usize,
}

impl StartUpPages {
    pub fn unmap() -> Self {
        unmap_all();
        Self { messages: 0 }
    }

    pub fn count_message(&mut self) {
        self.messages = self.messages.saturating_add(1);
        if self.messages == limits::START_UP_MESSAGES {
            unmap_all();
        }
    }
}

/// A debug build keeps them, since a debugger's breakpoints would go with them.
fn unmap_all() {
    if !cfg!(debug_assertions) {
        // SAFETY: the callback only reads the headers that it is given.
        unsafe { libc::dl_iterate_phdr(Some(unmap_read_only_segments), std::ptr::null_mut()) };
    }
}

unsafe extern "C" fn unmap_read_only_segments(object: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
    // SAFETY: the C library describes a loaded object. A segment that is not writable holds nothing but its file's
    // bytes, so dropping whole pages of it loses nothing.
    unsafe {
        let (object, page) = (&*object, libc::sysconf(libc::_SC_PAGESIZE) as usize);
        let headers = std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
        for segment in headers.iter().filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_W == 0) {
            let start = (object.dlpi_addr as usize).wrapping_add(segment.p_vaddr as usize);
            let (first, end) = (start.next_multiple_of(page), (start + segment.p_memsz as usize) / page * page);
            libc::madvise(first as *mut c_void, end.saturating_sub(first), libc::MADV_DONTNEED);
        }
    }
    0
}
