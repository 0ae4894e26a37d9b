.PHONY: container-test container-fuzz

container-test: ## Drive the real dockerd and podman in private namespaces, as root (BERTH=PATH tests that binary)
ifndef BERTH
	@scripts/need build debug
	$(CARGO) build --locked
endif
	tests/containers/run "$(or $(BERTH),$(CARGO_TARGET_DIR)/debug/berth)" "$(CARGO_TARGET_DIR)/containers"

CASES ?= 1000000
container-fuzz: ## Give the Docker driver's HTTP reader CASES damaged requests, from SEED
	@scripts/need build debug
	BERTH_FUZZ_SEED=$(SEED) BERTH_FUZZ_CASES=$(CASES) $(CARGO) test --locked --lib docker::http::tests::fuzz -- --nocapture
