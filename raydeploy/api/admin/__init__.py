"""SGLang's routes for routers, benchmarks and fine-tuning loops."""
