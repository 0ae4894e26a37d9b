# `make help` lists the targets: each is described by the ## comment on its line.

CARGO ?= cargo
export CARGO
export CARGO_TARGET_DIR ?= target
# mkfs lives in sbin, which ordinary users often lack. scripts/need fills .tools/bin.
export PATH := $(PATH):$(HOME)/.cargo/bin:/usr/sbin:/sbin:$(CURDIR)/.tools/bin

# A CXXFLAGS in the environment replaces the one in .cargo/config.toml, which gRPC needs.
ifdef CXXFLAGS
override CXXFLAGS += -include cstdint
export CXXFLAGS
endif

.DEFAULT_GOAL := help
.DELETE_ON_ERROR:
.PHONY: help run test interop lint

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  make %-15s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

run: ## Start the agent on examples/quickstart and mount a volume; Ctrl-C stops it
	@scripts/need build debug run
	$(CARGO) build --locked
	@scripts/quickstart "$(CARGO_TARGET_DIR)/debug/berth"

test: ## Run the tests (ARGS goes to cargo test)
	@scripts/need build debug test
	$(CARGO) test --locked $(ARGS)

interop: ## Try berth against the running CSI plugin at SOCKET=PATH
	@scripts/need build debug
	$(CARGO) build --locked
	@tests/interop "$(CARGO_TARGET_DIR)/debug/berth" "$(SOCKET)"

lint: ## Check formatting, clippy with and without clustering, the shell scripts and the systemd units
	@scripts/need build shellcheck:shellcheck
	$(CARGO) fmt --check
	$(CARGO) clippy --locked --all-targets -- -D warnings
	$(CARGO) clippy --locked --no-default-features -- -D warnings
	scripts/shell-files | xargs -0 shellcheck --external-sources
	scripts/verify-units

.PHONY: chaos
ROUNDS ?= 200
SEED ?= 1
chaos: ## Break a cluster of three and an HA pair for ROUNDS rounds (DEFAULT_TIMEOUTS=1, FEATURES="--features tls")
	@scripts/need build debug etcd:etcd-server ip:iproute2 $(if $(findstring tls,$(FEATURES)),openssl:openssl)
	CI=true BERTH_CHAOS_ROUNDS=$(ROUNDS) BERTH_CHAOS_SEED=$(SEED) BERTH_E2E_REPORT=/dev/fd/9 \
		BERTH_CHAOS_DEFAULT_TIMEOUTS=$(DEFAULT_TIMEOUTS) \
		$(CARGO) test --locked $(FEATURES) --test e2e chaos:: 9>&1

.PHONY: soak
KILLS ?= 1000
soak: ## SIGKILL the agent KILLS times under load, with real mounts, and look for losses and leaks
	@scripts/need build debug test
	CI=true BERTH_SOAK_KILLS=$(KILLS) BERTH_SOAK_SEED=$(SEED) BERTH_E2E_REPORT=/dev/fd/9 \
		$(CARGO) test --locked --test e2e soak:: 9>&1

.PHONY: bench
bench: ## Measure berth beside a bare gRPC client and Nomad, as root (ARGS=--help)
	@scripts/need build release strace:strace ip:iproute2
	$(CARGO) build --locked --release --example bench --example floor
	$(CARGO) build --locked --release
	"$(CARGO_TARGET_DIR)/release/examples/bench" $(ARGS)

include packaging/firmware.mk
include $(wildcard tests/*/*.mk)
