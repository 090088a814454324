//! Links the library as `libcuda.so.1`, in a way that lets it load in any container image.

fn main() {
    portable_link::link_as("libcuda.so.1");
}
