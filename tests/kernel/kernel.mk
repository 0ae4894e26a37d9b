.PHONY: kernel-test
kernel-test: ## Run the tests of mounts and of the built-in plugin on Linux 5.10, in QEMU (TESTS="NAME..." picks some)
	@scripts/need build debug test qemu
	tests/kernel/run "$(CARGO_TARGET_DIR)" $(TESTS)

.PHONY: disk-test
disk-test: ## In QEMU, take the data disk away under a mounted volume, give it back, and follow the advice
	@scripts/need build debug qemu
	tests/kernel/run "$(CARGO_TARGET_DIR)" --lose-disk

.PHONY: watchdog-test
watchdog-test: ## In QEMU, see that a watchdog device resets a guest whose agent is frozen, and no other
	@scripts/need build debug qemu etcd:etcd-server ip:iproute2
	tests/kernel/run "$(CARGO_TARGET_DIR)" --watchdog
