.PHONY: prometheus-test
lint: prometheus-test
prometheus-test: ## Check the Prometheus rules with promtool, and try them on made-up series
	@scripts/need promtool:prometheus
	promtool check rules packaging/prometheus/berth.rules.yml
	promtool test rules tests/prometheus/rules.test.yml
