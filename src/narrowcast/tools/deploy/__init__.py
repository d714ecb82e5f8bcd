"""One model on several devices: strategies, stages, pipelines and replicas."""
