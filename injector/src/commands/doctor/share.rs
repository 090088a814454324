//! Lists the policies and variables that ask for a share, and points out the requests that have no effect.

use aliquot_share::Share;
use aliquot_share::effective::{ProcessEnv, Sources};
use aliquot_share::locations::{POLICY_DIR, POLICY_FILE, POLICY_VARIABLE};
use aliquot_share::variables::Variables;

use super::finding::Finding;
use crate::host::tenants::Tenant;
use crate::output;

/// Returns what each policy and each set of variables asks for. It reads them one by one, so that a fault in one
/// does not hide the others.
pub fn list_sources(env: &ProcessEnv) -> Vec<Finding> {
    let mut findings = Vec::new();
    for path in env.policy_paths() {
        match env.read_policy(&path) {
            Ok(policy) => {
                let share = output::share(policy.share);
                findings.push(Finding::ok("share", format!("{share}, from {}", path.display())));
                for (card, cap) in policy.cards.iter().flatten() {
                    findings.push(Finding::ok("share", format!("memory {cap} on {card}")));
                }
            }
            Err(error) => findings.push(Finding::fault("share", format!("CUDA will not start: {error}"))),
        }
    }
    match env.share_variables() {
        Ok(variables) => findings.extend(list_variables(&variables)),
        Err(error) => findings.push(Finding::fault("share", format!("CUDA will not start: {error}"))),
    }
    findings
}

fn list_variables(variables: &Variables) -> impl Iterator<Item = Finding> {
    let [own, mut hami] = variables.on_card(None);
    hami.burst = variables.hami.burst() == Some(true);
    hami.priority = variables.hami.priority.unwrap_or_default();
    let hami_source = if variables.hami.goes_by_index() {
        "HAMi's variables, on the card where they are tightest"
    } else {
        "HAMi's variables"
    };
    [(own, "aliquot's variables"), (hami, hami_source)]
        .into_iter()
        .filter(|(share, _)| *share != Share::default())
        .map(|(share, source)| Finding::ok("share", format!("{}, from {source}", output::share(share))))
}

/// Returns a note for each variable that the shim ignores.
pub fn list_ineffective(env: &ProcessEnv, sources: &Sources) -> Vec<Finding> {
    let ignored = sources.variables.hami.ignored(&sources.policies, env.assigned_ledger().is_some());
    ignored.map(|warning| Finding::note("share", warning)).collect()
}

/// Explains why a process has no share. It may never have had one, or it may have lost its run's variables.
pub fn explain_absence(run: Option<&Tenant>) -> Finding {
    let text = match run {
        Some(run) => format!(
            "it was started under {}, but has lost {POLICY_VARIABLE}, as with `env -i` or `sudo`",
            run.label
        ),
        None => format!("there is no {POLICY_DIR}/{POLICY_FILE}, and {POLICY_VARIABLE} is not set"),
    };
    Finding::note("share", text)
}
