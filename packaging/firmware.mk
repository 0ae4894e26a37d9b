# Release builds, installation and the tests of both. docs/firmware.md explains the variables.

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
DATADIR ?= $(PREFIX)/share
UNITDIR ?= $(PREFIX)/lib/systemd/system
# The profile of the program that writes the man pages and completions on the build machine.
HOST_PROFILE ?= release

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
TRIPLE := $(or $(TARGET),$(shell uname -m)-unknown-linux-gnu)
FLAVOR := $(TRIPLE)$(if $(STATIC),-static)
# Cargo gives static and dynamic builds the same path, so each is copied to one of its own.
OUT := $(CARGO_TARGET_DIR)/berth/$(FLAVOR)
MANUAL := $(CARGO_TARGET_DIR)/berth/manual
SOURCES := Cargo.toml Cargo.lock .cargo/config.toml build.rs packaging/no-unwind-tables.ld $(shell find src proto -type f 2>/dev/null)

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER ?= aarch64-linux-gnu-gcc
export CARGO_TARGET_ARMV7_UNKNOWN_LINUX_GNUEABIHF_LINKER ?= arm-linux-gnueabihf-gcc
export BINDGEN_EXTRA_CLANG_ARGS_armv7_unknown_linux_gnueabihf ?= -I/usr/arm-linux-gnueabihf/include
export TARGET_CMAKE ?= $(abspath packaging/cmake-unity)
GNU_TRIPLE := $(subst armv7,arm,$(subst -unknown,,$(TARGET)))
TARGET_CXX_DRIVER := $(if $(TARGET),$(GNU_TRIPLE)-g++,$(CXX))

# Flags for the last crate alone, so that a static build reuses the compiled gRPC. That asks for
# libstdc++ as a shared library, so the linker is first shown a directory with only the archive.
STATIC_FLAGS := -- -C target-feature=+crt-static -L native="$(abspath $(OUT))/lib"

.PHONY: all build static aarch64 armv7 install uninstall dist aarch64-test armv7-test appliance-test FORCE

build: $(OUT)/berth ## Build the release binary, target/release/berth

all: $(OUT)/berth $(OUT)/THIRD-PARTY-LICENSES $(MANUAL)/done ## Build all that `make install` installs

static: ## Build a statically linked release binary
	@$(MAKE) --no-print-directory build STATIC=1

aarch64: ## Cross-build the release binary for 64-bit Arm
	@$(MAKE) --no-print-directory build TARGET=aarch64-unknown-linux-gnu

armv7: ## Cross-build the release binary for 32-bit Arm
	@$(MAKE) --no-print-directory build TARGET=armv7-unknown-linux-gnueabihf

# Installing asks cargo only if something has changed, so `sudo make install` needs none.
$(OUT)/berth: $(SOURCES) $(OUT)/features $(if $(filter build dist,$(MAKECMDGOALS)),FORCE)
	@scripts/need build release $(if $(TARGET),target=$(TARGET))
ifdef STATIC
	@mkdir -p "$(OUT)/lib" && ln -sf "$$($(TARGET_CXX_DRIVER) -print-file-name=libstdc++.a)" "$(OUT)/lib/"
endif
	$(CARGO) rustc --locked --release --bin berth $(if $(TARGET),--target $(TARGET)) $(FEATURES) $(if $(STATIC),$(STATIC_FLAGS))
	install "$(CARGO_TARGET_DIR)/$(if $(TARGET),$(TARGET)/)release/berth" "$@"

$(OUT)/features: FORCE
	@mkdir -p "$(OUT)" && echo '$(FEATURES)' | cmp -s - "$@" || echo '$(FEATURES)' >"$@"

$(OUT)/THIRD-PARTY-LICENSES: Cargo.lock scripts/licenses $(OUT)/features
	scripts/licenses $(TRIPLE) $(FEATURES) >"$@"

$(MANUAL)/done: $(SOURCES) examples/manpages.rs
	@scripts/need build
	rm -rf "$(MANUAL)" && mkdir -p "$(MANUAL)"
	$(CARGO) run --locked --profile $(HOST_PROFILE) --example manpages -- "$(MANUAL)"
	@touch "$@"

install: all ## Install under DESTDIR and PREFIX (default /usr/local)
	install -D -m 755 "$(OUT)/berth" "$(DESTDIR)$(BINDIR)/berth"
	install -D -m 644 -t "$(DESTDIR)$(DATADIR)/man/man1" "$(MANUAL)"/*.1
	install -D -m 644 "$(MANUAL)/berth.bash" "$(DESTDIR)$(DATADIR)/bash-completion/completions/berth"
	install -D -m 644 "$(MANUAL)/_berth" "$(DESTDIR)$(DATADIR)/zsh/site-functions/_berth"
	install -D -m 644 "$(MANUAL)/berth.fish" "$(DESTDIR)$(DATADIR)/fish/vendor_completions.d/berth.fish"
	install -D -m 644 -t "$(DESTDIR)$(DATADIR)/berth" examples/berth.toml proto/berth.proto
	install -D -m 644 -t "$(DESTDIR)$(DATADIR)/berth/systemd" packaging/systemd/examples/*
	install -D -m 644 -t "$(DESTDIR)$(DATADIR)/berth/prometheus" packaging/prometheus/berth.rules.yml
	install -D -m 644 -t "$(DESTDIR)$(DATADIR)/berth/busybox" packaging/busybox/inittab
	install -D -m 755 -t "$(DESTDIR)$(DATADIR)/berth/busybox" packaging/busybox/volume-service
	install -D -m 644 -t "$(DESTDIR)$(DATADIR)/doc/berth" README.md LICENSE "$(OUT)/THIRD-PARTY-LICENSES"
	install -D -m 644 -t "$(DESTDIR)$(DATADIR)/doc/berth/docs" docs/*.md
	for unit in berth berth-shutdown; do \
	    sed 's|@BINDIR@|$(BINDIR)|' packaging/systemd/$$unit.service.in | \
	        install -D -m 644 /dev/stdin "$(DESTDIR)$(UNITDIR)/$$unit.service" || exit; \
	done

uninstall: ## Remove what `make install` installed; config, state and data stay
	rm -f "$(DESTDIR)$(BINDIR)/berth" "$(DESTDIR)$(UNITDIR)/berth.service" "$(DESTDIR)$(UNITDIR)/berth-shutdown.service"
	cd "$(DESTDIR)$(DATADIR)" && rm -rf berth doc/berth man/man1/berth.1 man/man1/berth-*.1 \
	    bash-completion/completions/berth zsh/site-functions/_berth fish/vendor_completions.d/berth.fish

dist: all ## Pack the installed files into dist/, with checksums
	rm -rf dist/berth-$(VERSION)-$(FLAVOR)
	@$(MAKE) -s install DESTDIR=dist/berth-$(VERSION)-$(FLAVOR)
	scripts/dist dist/berth-$(VERSION)-$(FLAVOR)

aarch64-test: aarch64 ## Run a volume's life with the Arm binary, under qemu-user
	@scripts/need qemu-aarch64:qemu-user run
	scripts/volume-life qemu-aarch64 -L /usr/aarch64-linux-gnu \
	    "$(CARGO_TARGET_DIR)/berth/aarch64-unknown-linux-gnu$(if $(STATIC),-static)/berth"

armv7-test: armv7 ## The same for 32-bit Arm, with sizes past 4 GiB and in the year 2040, as root
	@scripts/need qemu-arm:qemu-user jq:jq run
	tests/armv7/run "$(CARGO_TARGET_DIR)/berth/armv7-unknown-linux-gnueabihf$(if $(STATIC),-static)/berth"

appliance-test: $(if $(BERTH),,static) ## Boot an image in QEMU and cut its power (ROUNDS=50)
	@scripts/need qemu mkfs.ext4:e2fsprogs e2fsck:e2fsprogs
	tests/appliance/run "$(or $(BERTH),$(CARGO_TARGET_DIR)/berth/$(TRIPLE)-static/berth)" "$(CARGO_TARGET_DIR)/appliance"
