//! From `helm install` and a pod's annotation, or a Docker command line, to `nvidia-smi` inside.

mod admission;
mod agent;
mod availability;
mod chart;
mod containers;
mod guards;
mod manual;
mod monitoring;
mod placement;
mod preemption;
mod release;
mod stack;
