# This build and the last release, each on the other's state; docs/state.md describes it.

LAST_RELEASE := b217965
COMPAT_OLD := $(or $(OLD),$(CARGO_TARGET_DIR)/compat/berth-$(LAST_RELEASE))

.PHONY: compat

# The release is built first, since both builds put their binary at the same path.
compat: ## Run this build and the last release on each other's state, as root (OLD=PATH skips building that)
	@scripts/need build debug test etcd:etcd-server ip:iproute2
	$(if $(OLD),,tests/compat/build-release $(LAST_RELEASE) "$(COMPAT_OLD)")
	$(CARGO) build --locked
	@tests/compat/run "$(COMPAT_OLD)" "$(CARGO_TARGET_DIR)/debug/berth"
	@tests/compat/pair "$(COMPAT_OLD)" "$(CARGO_TARGET_DIR)/debug/berth"
