/* Leaves the tables for stack unwinding out of a release binary; build.rs says when.
   The start-up files keep theirs, which a static link refers to. */
SECTIONS {
    /DISCARD/ : { EXCLUDE_FILE(*crt*.o) *(.eh_frame) *(.gcc_except_table .gcc_except_table.*) }
} INSERT AFTER .text;
