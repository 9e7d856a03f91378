//! NVIDIA's run-time compiler, found in a CUDA toolkit or in NVIDIA's Python wheel.

use std::env;
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use libloading::Library;

use crate::{Error, Result};

type Program = *mut c_void;
type Strings = *const *const c_char;

pub struct Nvrtc {
    library: Library,
    /// NVRTC opens this by name, which finds it only if it is on the loader's path or already loaded.
    _builtins: Option<Library>,
    pub version: (c_int, c_int),
}

impl Nvrtc {
    /// The first that knows the card. A driver cannot load what a later major version makes.
    pub fn find(driver_major: c_int, capability: usize) -> Result<Self> {
        let names =
            [13, 12].into_iter().filter(|&major| major <= driver_major).map(|major| format!("libnvrtc.so.{major}"));
        let folders = folders();
        let paths = names.flat_map(|name| folders.iter().map(move |folder| folder.join(&name)));
        let wheel = if driver_major >= 13 { "nvidia-cuda-nvrtc==13.0.*" } else { "nvidia-cuda-nvrtc-cu12" };
        let needed = oldest_version(capability);
        let mut newest = None;
        for nvrtc in paths.filter_map(|path| Self::open(&path)) {
            if nvrtc.version >= needed {
                return Ok(nvrtc);
            }
            newest = newest.max(Some(nvrtc.version));
        }
        Err(newest.map_or(Error::NoCompiler { wheel }, |found| Error::OldCompiler { found, needed, wheel }))
    }

    fn open(path: &Path) -> Option<Self> {
        // SAFETY: NVIDIA's libraries do nothing unsound when loaded.
        let load = |path: &Path| unsafe { Library::new(path) }.ok();
        let (library, mut version) = (load(path)?, (0, 0));
        // SAFETY: this is the function's declared type, and it writes two integers.
        unsafe {
            library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion").ok()?(
                &mut version.0,
                &mut version.1,
            )
        };
        let builtins = load(&path.with_file_name(format!("libnvrtc-builtins.so.{}.{}", version.0, version.1)));
        Some(Self { library, _builtins: builtins, version })
    }

    /// Returns the cubin, or the compiler's complaints.
    pub fn compile(
        &self,
        source: &str,
        headers: &[(&str, &str)],
        options: &[String],
    ) -> std::result::Result<Vec<u8>, String> {
        let text = |text: &str| CString::new(text).unwrap_or_default();
        let (names, contents): (Vec<_>, Vec<_>) = headers.iter().map(|header| (text(header.0), text(header.1))).unzip();
        let (source, options): (_, Vec<_>) = (text(source), options.iter().map(|option| text(option)).collect());
        let [names, contents, options] =
            [&names, &contents, &options].map(|list| list.iter().map(|item| item.as_ptr()).collect::<Vec<_>>());
        macro_rules! call {
            ($name:expr, $($argument:expr => $type:ty),*) => {
                // SAFETY: the types are those of nvrtc.h, the strings outlive the call, and each output buffer has the
                // size that NVRTC has just asked for.
                unsafe {
                    let function = self.library.get::<unsafe extern "C" fn($($type),*) -> c_int>($name);
                    function.map_err(|error| error.to_string())?($($argument),*) == 0
                }
            };
        }
        let mut program: Program = null_mut();
        let made = call!("nvrtcCreateProgram", &mut program => *mut Program, source.as_ptr() => *const c_char,
            c"kernel.cu".as_ptr() => *const c_char, names.len() as c_int => c_int, contents.as_ptr() => Strings, names.as_ptr() => Strings);
        let compiled = made
            && call!("nvrtcCompileProgram", program => Program, options.len() as c_int => c_int, options.as_ptr() => Strings);
        let (getter, mut size) = (if compiled { "nvrtcGetCUBIN" } else { "nvrtcGetProgramLog" }, 0);
        let sized = call!(&*format!("{getter}Size"), program => Program, &mut size => *mut usize);
        let mut bytes = vec![0; size];
        let read = sized && call!(getter, program => Program, bytes.as_mut_ptr() => *mut u8);
        let destroyed = call!("nvrtcDestroyProgram", &mut program => *mut Program);
        if compiled && read && destroyed {
            Ok(bytes)
        } else {
            Err(String::from_utf8_lossy(&bytes).trim_end_matches('\0').into())
        }
    }
}

/// Of NVRTC, for a compute capability.
fn oldest_version(capability: usize) -> (c_int, c_int) {
    match capability {
        ..100 => (12, 0),
        100 | 101 | 120 => (12, 8),
        103 | 121 => (12, 9),
        _ => (13, 0),
    }
}

/// The loader's own path (the empty folder), toolkits, and then the wheels of Python environments.
fn folders() -> Vec<PathBuf> {
    let variables = |names: [&'static str; 2]| names.into_iter().filter_map(env::var_os).map(PathBuf::from);
    let toolkits = variables(["CUDA_HOME", "CUDA_PATH"]).chain(["/usr/local/cuda".into(), "/opt/cuda".into()]);
    let mut folders: Vec<PathBuf> =
        [PathBuf::new()].into_iter().chain(toolkits.map(|root| root.join("lib64"))).collect();
    let prefixes = variables(["VIRTUAL_ENV", "CONDA_PREFIX"]).chain(env::home_dir().map(|home| home.join(".local")));
    for lib in prefixes.chain(["/usr/local".into(), "/usr".into()]).map(|prefix| prefix.join("lib")) {
        let pythons = lib.read_dir().into_iter().flatten().flatten();
        for python in pythons.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3")) {
            for packages in ["site-packages", "dist-packages"].map(|name| python.path().join(name)) {
                folders.extend(["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"].map(|wheel| packages.join(wheel)));
            }
        }
        folders.push(lib);
    }
    folders
}
