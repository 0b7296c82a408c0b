//! Relocated programs, on their way through the verifier.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail};
use aya_obj::generated::bpf_prog_type::{BPF_PROG_TYPE_SCHED_ACT, BPF_PROG_TYPE_SCHED_CLS};
use weir_abi::names::program::DEFERRED;

use super::map::RawMap;
use super::refusal::explained;
use super::sys::load::{self, Code};

/// A program that the verifier has accepted.
#[derive(Debug)]
pub struct Program {
    fd: OwnedFd,
    pub id: u32,
    /// How many instructions the verifier walked; its limit is a million.
    pub verified_instructions: u32,
    pub(super) attach_type: u32,
}

impl AsFd for Program {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// A tc program, loaded once more.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Form {
    /// As it is, under another ID.
    Twin,
    /// As a filter's action.
    Action,
}

enum Slot {
    Waiting(Arc<Code>),
    Loaded(Arc<Program>),
    /// Asking again would get the same answer, and another log.
    Refused(String),
}

/// The programs of one build over one set of maps. Each is verified when it is first asked for.
pub struct Programs {
    slots: BTreeMap<String, Mutex<Slot>>,
    forms: BTreeMap<(String, Form), Mutex<Slot>>,
    license: CString,
    btf: Arc<OwnedFd>,
    /// The waiting programs name their maps by these descriptors.
    pub(super) maps: BTreeMap<String, RawMap>,
}

impl Programs {
    pub(super) fn new(
        code: BTreeMap<String, Code>,
        license: CString,
        btf: Arc<OwnedFd>,
        maps: BTreeMap<String, RawMap>,
    ) -> Self {
        let (mut slots, mut forms) = (BTreeMap::new(), BTreeMap::new());
        for (name, code) in code {
            let code = Arc::new(code);
            let waiting = || Mutex::new(Slot::Waiting(code.clone()));
            if code.program_type == BPF_PROG_TYPE_SCHED_CLS as u32 && name != DEFERRED {
                forms.extend([Form::Twin, Form::Action].map(|it| ((name.clone(), it), waiting())));
            }
            slots.insert(name, waiting());
        }
        Self { slots, forms, license, btf, maps }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.slots.keys().map(String::as_str)
    }

    /// By one of [`weir_abi::names::program`].
    pub fn get(&self, name: &str) -> Result<Arc<Program>> {
        let slot = self.slots.get(name).with_context(|| format!("there is no program {name}"))?;
        self.load(name, slot, None)
    }

    pub(super) fn get_as(&self, name: &str, form: Form) -> Result<Arc<Program>> {
        let slot = self.forms.get(&(name.to_owned(), form));
        self.load(name, slot.with_context(|| format!("{name} is no tc program"))?, Some(form))
    }

    fn load(&self, name: &str, slot: &Mutex<Slot>, form: Option<Form>) -> Result<Arc<Program>> {
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        let mut code = match &*slot {
            Slot::Loaded(program) => return Ok(program.clone()),
            Slot::Refused(reason) => bail!("{reason}"),
            Slot::Waiting(code) => code.clone(),
        };
        if form == Some(Form::Action) {
            Arc::make_mut(&mut code).program_type = BPF_PROG_TYPE_SCHED_ACT as u32;
        }
        let attach_type = code.attach_type;
        let fd = explained(name, |log| load::program(&code, &self.license, self.btf.as_fd(), log))
            .inspect_err(|reason| *slot = Slot::Refused(reason.to_string()))?;
        let info = load::program_info(fd.as_fd())?;
        let program = Arc::new(Program {
            fd,
            id: info.id,
            verified_instructions: info.verified_instructions,
            attach_type,
        });
        *slot = Slot::Loaded(program.clone());
        Ok(program)
    }

    /// Verifies on two threads; name the largest programs first.
    pub(super) fn load_all(&self, names: &[&str]) -> Result<()> {
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(name) = names.get(next.fetch_add(1, Ordering::Relaxed)) {
                self.get(name)?;
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let other = scope.spawn(work);
            work().and(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }
}
