# The deterministic simulator; docs/simulator.md describes it.

SEEDS ?= 100000
FIRST ?= 0
SIM := "$(CARGO_TARGET_DIR)/debug/examples/sim"
SIM_KIND := $(if $(PAIR),$(if $(HASTY),hasty-pair,pair),$(if $(CLUSTER),cluster,single))

.PHONY: sim

# Only the simulator is optimised. It shares the debug build's dependencies, so gRPC is not built again.
sim: ## Simulate faults: SEEDS=N FIRST=S CLUSTER=1 PAIR=1 HASTY=1 TRACE=1 KEEP_GOING=1; or measure: SCALE=1, PLACEMENT=1
	@scripts/need build debug
	$(CARGO) rustc --locked --example sim -- -C opt-level=2 -C debug-assertions=off -C overflow-checks=on -C codegen-units=4
ifdef SCALE
	$(SIM) scale 100 10000
else ifdef PLACEMENT
	$(SIM) placement
else ifdef TRACE
	$(SIM) trace $(SIM_KIND) $(FIRST)
else
	$(SIM) $(SIM_KIND) $(FIRST) $(SEEDS) $(if $(KEEP_GOING),--keep-going)
endif
