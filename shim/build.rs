//! Links the shim so that it loads in any container image, whichever C library the image has.

fn main() {
    portable_link::link_as("libaliquot.so");
}
