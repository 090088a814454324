//! One row of `doctor`'s report.

#[derive(Clone, Copy, PartialEq)]
enum Severity {
    Ok,
    Note,
    Fault,
}

/// Holds what was found about one subject, such as the library or the ledger.
pub struct Finding {
    severity: Severity,
    subject: &'static str,
    text: String,
}

impl Finding {
    /// Reports something that is as it should be.
    pub fn ok(subject: &'static str, text: impl Into<String>) -> Self {
        Self { severity: Severity::Ok, subject, text: text.into() }
    }

    /// Reports something that may surprise the user, but does not break a limit.
    pub fn note(subject: &'static str, text: impl Into<String>) -> Self {
        Self { severity: Severity::Note, subject, text: text.into() }
    }

    /// Reports something that keeps a share from working.
    pub fn fault(subject: &'static str, text: impl Into<String>) -> Self {
        Self { severity: Severity::Fault, subject, text: text.into() }
    }

    pub fn is_fault(&self) -> bool {
        self.severity == Severity::Fault
    }

    /// Returns the cells of the finding's row.
    pub fn cells(&self) -> [&str; 3] {
        let mark = match self.severity {
            Severity::Ok => "ok",
            Severity::Note => "note",
            Severity::Fault => "FAIL",
        };
        [mark, self.subject, &self.text]
    }
}
