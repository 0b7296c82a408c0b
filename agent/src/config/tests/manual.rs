//! The page only names kube-proxy's options and each flag's choices: `weir run --help` explains them.

use crate::config::Flags;
use crate::config::options::{Effect, SPECS};
use crate::manual::{assert_current, code, table};

const PAGE: &str = "configuration.md";

#[test]
fn lists_the_flags_that_have_no_field() {
    let command = Flags::command();
    let arguments = command.get_arguments();
    let own = arguments.filter(|arg| SPECS.iter().all(|spec| arg.get_id() != spec.flag));
    let rows = own.map(|arg| {
        let choices: Vec<_> =
            arg.get_possible_values().iter().map(|choice| code(choice.get_name())).collect();
        let choices = if choices.is_empty() {
            String::new()
        } else {
            format!(" One of {}.", choices.join(", "))
        };
        let default = arg.get_default_values().first().and_then(|value| value.to_str());
        [
            code(&format!("--{}", arg.get_long().unwrap())),
            code(default.unwrap_or("")),
            format!("{}.{choices}", arg.get_help().unwrap()),
        ]
    });
    assert_current(PAGE, "flags", &table(["Flag", "Default", "Meaning"], rows));
}

#[test]
fn lists_kube_proxys_options() {
    for (name, ignored) in [("options", false), ("ignored", true)] {
        let specs = SPECS.iter().filter(|spec| (spec.effect == Effect::Ignored) == ignored);
        let fields: Vec<_> = specs.map(|spec| code(spec.field)).collect();
        assert_current(PAGE, name, &format!("{}.\n", fields.join(",\n")));
    }
}
