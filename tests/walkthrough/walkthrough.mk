# The commands of docs/walkthrough.md, as the page has them. LAST_RELEASE and COMPAT_OLD are those of compat.mk.

.PHONY: walkthrough-test

# The release is built first, since both builds put their binary at the same path.
walkthrough-test: ## Run the commands of docs/walkthrough.md, as root (BERTH=PATH tests that binary, OLD=PATH is the last release)
	$(if $(and $(BERTH),$(OLD)),,@scripts/need build debug)
	$(if $(OLD),,tests/compat/build-release $(LAST_RELEASE) "$(COMPAT_OLD)")
	$(if $(BERTH),,$(CARGO) build --locked)
	tests/walkthrough/run "$(COMPAT_OLD)" "$(or $(BERTH),$(CARGO_TARGET_DIR)/debug/berth)" "$(CARGO_TARGET_DIR)/walkthrough"
