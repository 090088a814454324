//! A certificate with its key, in the form in which both sources of certificates hand it to the server.

/// Holds a certificate chain and its private key, both in PEM.
#[derive(Clone, PartialEq)]
pub struct PemPair {
    pub chain: Vec<u8>,
    pub key: Vec<u8>,
}
