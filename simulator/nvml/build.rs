//! Links the library as `libnvidia-ml.so.1`, in a way that lets it load in any container image.

fn main() {
    portable_link::link_as("libnvidia-ml.so.1");
}
