.PHONY: systemd-test

systemd-test: ## Boot the shipped units under systemd-nspawn, as root (BERTH=PATH tests that binary)
ifndef BERTH
	@scripts/need build debug
	$(CARGO) build --locked
endif
	tests/systemd/run "$(or $(BERTH),$(CARGO_TARGET_DIR)/debug/berth)" "$(CARGO_TARGET_DIR)/systemd"
