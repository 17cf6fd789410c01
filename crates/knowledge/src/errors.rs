//! How programs, launchers and kernels word a death for lack of memory.
//!
//! The wordings are regular expressions. Terminals and forums break lines anywhere, even inside a number,
//! so most are for *squeezed* text: in lower case, with white space and all but ASCII taken out.

pub mod figures;
pub mod progress;
mod stages;

pub use stages::{Operation, Stage, is_torch_load};
use whyoom_evidence::Backend::{Cuda, Hip, Mps, Xpu};
use whyoom_evidence::FailureKind::{self, *};
use whyoom_evidence::{
    Application, Enforcer, Indirect as Hint, Launcher, System, Unrelated as Other, WorldSize,
};

/// For squeezed text. Of those that fit at one place, the first counts.
pub const MESSAGES: &[(FailureKind, &[&str])] = &[
    (
        ImpossibleSize,
        &[
            r"(?:(?:cuda|hip|xpu)outofmemory\.?)?triedtoallocatemorethan1eb",
            r"storagesizecalculationoverflowed",
            r"unabletoallocate[0-9.]+[pe]ibforanarray",
        ],
    ),
    (
        Allocator(Cuda),
        &[
            r"cudaoutofmemory[.,:]?\**(?:triedtoallocate|allocationwaspreemptively)",
            r"(?:outofmemoryerror[^0-9]{0,24})?(?:duringprocessing!*)?allocationondevice[0-9]*wouldexceed",
            // A paste that starts after the backend's name.
            r"triedtoallocate[0-9.]+[a-z]+[.(]gpu[0-9]",
        ],
    ),
    (Allocator(Hip), &[r"hipoutofmemory\.?triedtoallocate"]),
    (Allocator(Xpu), &[r"xpuoutofmemory\.?triedtoallocate"]),
    (Allocator(Mps), &["mpsbackendoutofmemory", "error:invalidbuffersize:[0-9]"]),
    (
        AsyncAllocator,
        &[
            "outofmemoryerror[^0-9]{0,24}allocationondevice",
            // ComfyUI.
            "duringprocessing!*allocationondevice",
            "allocationondevicethiserrormeans",
        ],
    ),
    (Pinned, &[r"(?:cudahostalloc|cudamallochost|cudahostregister)[^a-z]{0,8}(?:failed|outofmemory)"]),
    (
        AllocatorInBrief(Cuda),
        &[
            r"cudaruntimeerror\(2\):outofmemoryat[a-z0-9_./\\:-]{0,160}?thc(?:storage|tensor)",
            r"thc(?:storage|tensor)[a-z]*\.culine=[0-9]+error=2:outofmemory",
            "cudaoutofmemory",
        ],
    ),
    (AllocatorInBrief(Hip), &["hipoutofmemory"]),
    (AllocatorInBrief(Xpu), &["xpuoutofmemory"]),
    (
        Driver(Cuda),
        &[
            r"cuda(?:runtime|driver)?error(?:\(2\))?:?outofmemory",
            "error=2:outofmemory",
            "cuda_error_out_of_memory",
            "cudaerrormemoryallocation",
            "cudamallocfailed:outofmemory",
            r"cudagetdevicecount\(\)[^0-9]{0,120}error2:outofmemory",
            "cu(?:blas|dnn|solver|sparse)_status_alloc_failed",
            "cudnn_status_internal_error_device_allocation_failed",
            "cufft_alloc_failed",
            "cudafailure2?'outofmemory",
            "failedtocudacalloc",
            r"curesulterror(?:result=|:)2(?:file|\(outofmemory)",
            r"\[cuda\]:outofmemory",
            // CuPy, and bitsandbytes.
            "outofmemoryallocating[0-9,]+bytes",
            "erroroutofmemoryatline[0-9]+infile",
        ],
    ),
    (
        Driver(Hip),
        &[
            "hiperror:outofmemory",
            "hiperroroutofmemory",
            "hipblas_status_alloc_failed",
            "miopenstatusallocfailed",
        ],
    ),
    (Driver(Xpu), &["(?:ur|ze)_result_error_out_of_device_memory"]),
    (
        OtherDevice,
        &["notenoughgpuvideomemory", "(?:npu|musa|mlu)outofmemory", "ranoutofmemoryinmemoryspacehbm"],
    ),
    (Driver(Mps), &["kiogpucommandbuffercallbackerroroutofmemory"]),
    (
        Indirect(Hint::Convolution),
        &[
            "unabletofindavalidcudnnalgorithm",
            "(?:get|find)wasunabletofindanengine",
            "novalidconvolutionalgorithmsavailable",
        ],
    ),
    (
        Indirect(Hint::Library),
        &[
            "cu(?:blas|dnn)_status_(?:not_initialized|internal_error|execution_failed)",
            "createcu(?:blas|dnn)handlefailed",
            "cusolver_status_internal_error,whencalling.?cusolverdncreate",
            "cuffterror:cufft_internal_error",
        ],
    ),
    (Indirect(Hint::Nvml), &["nvml_success==r.?internalassertfailed"]),
    (Indirect(Hint::Nccl), &["ncclunhandledcudaerror"]),
    (Indirect(Hint::XpuResources), &["(?:ur_result|pi)_error_out_of_resources"]),
    (
        KvCache,
        &[
            r"maxseqlen\([0-9]+\)islargerthanthemaximumnumberoftokens",
            r"maxseqlen\([0-9]+\),\(?[0-9.]+gibkvcacheisneeded",
            r"[0-9.]+gibkvcacheisneeded,whichislargerthan",
            "noavailablememoryforthecacheblocks",
            // SGLang.
            "islargerthantheprofiledvalue-[0-9]",
            r"notenoughmemory\.pleasetrytoincrease--mem-fraction-static",
        ],
    ),
    (NotFreeAtStart, &[r"freememoryondevice[a-z:0-9]*\([0-9./]+gib\)(?:onstartup)?islessthandesired"]),
    (
        WeightsRefused,
        &["somemodulesaredispatchedonthecpuorthedisk", "youaretryingtooffloadthewholemodeltothedisk"],
    ),
    (
        PageFile,
        &["winerror1455", r"\(oserror1455\)", "errorcode:?<?1455", "pagingfileistoosmall", r"\(0xc000012d\)"],
    ),
    (
        TensorMapping,
        &["unabletommap[0-9]+bytesfromfile<(?:/torch_[^>]*|filenamenotspecified)>:cannotallocate"],
    ),
    (FileMapping, &["unabletommap[0-9]+bytesfromfile<[^>]*>:cannotallocate"]),
    (
        Descriptors,
        &[
            "received0itemsofancdata",
            r"toomanyopenfiles\.communicationwiththeworkers",
            "unabletoopensharedmemoryobject<[^>]*>inread-writemode:toomanyopenfiles",
        ],
    ),
    (
        Host,
        &[
            "defaultcpuallocator:(?:can.?tallocate|notenough)memory",
            "torch:notenoughmemory",
            r"posix_memalign\(&data,galignment,nbytes\)==0\.12vs0",
            "unabletoallocate[0-9.]+[a-z]+foranarray",
            "std::bad_alloc",
            // Windows's STATUS_NO_MEMORY.
            r"\(0xc0000017\)",
            "runtimeerror:badallocation",
            r"\[errno12\]cannotallocatememory",
            r"cannotallocatememory\(oserror12\)",
            // Arrow, OpenCV and Rust.
            "arrowmemoryerror:(?:m|re)allocofsize",
            r"\(-4:insufficientmemory\)",
            "memoryallocationof[0-9]+bytesfailed",
        ],
    ),
    (
        SharedMemory,
        &[
            "killedbysignal:buserror",
            "unexpectedbuserrorencounteredinworker",
            "unableto(?:writeto|resize)file</torch_",
            "unabletoallocatesharedmemory",
            "usageofemptydirvolume.[a-z-]*shm[a-z-]*.exceedsthelimit",
            "errorwhilecreatingsharedmemorysegment/dev/shm/nccl",
        ],
    ),
    (ObjectStore, &["objectstorefullerror:"]),
    (CudaInWorker, &["cannotre-initializecudainforkedsubprocess", r"cannotpin.torch\.cuda\."]),
    (
        OomKilled(Enforcer::Cgroup),
        &["memorycgroupoutofmemory:kill(?:ed)?process", "oom-kill:constraint=constraint_memcg"],
    ),
    (
        OomKilled(Enforcer::Machine),
        &[
            r"outofmemory(?:\(oom_kill_allocating_task\))?:kill(?:ed)?process",
            "oom-kill:constraint=constraint_none",
        ],
    ),
    (
        OomKilled(Enforcer::Container),
        &[r#"reason"?[:=]"?oomkilled"#, r#"oomkilled"?[:=]true"#, "containerkilledduetomemoryusage"],
    ),
    (
        OomKilled(Enforcer::Eviction),
        &[r"nodewaslowonresource:\[?memory", r"nodehadcondition:\[memorypressure"],
    ),
    (
        OomKilled(Enforcer::Slurm),
        &[
            "detected[0-9]+oom.killevent",
            r"exceededmemorylimit\([0-9]+>[0-9]+\)",
            "exceeded(?:job|step)memorylimit",
            "tasks?[0-9,-]+:outofmemory",
        ],
    ),
    (
        OomKilled(Enforcer::Ray),
        &[
            "killedduetothenoderunninglowonmemory",
            r"killedduetomemorypressure\(oom\)",
            "morethan[0-9]+%ofthememoryonnode",
            "systemmemorylowatnodewithip",
            "ray-oom-prevention.html",
        ],
    ),
    (
        OomKilled(Enforcer::Other),
        &[
            // LSF, PBS, HTCondor, systemd, earlyoom, Colab, Kaggle and SageMaker.
            "term_memlimit",
            "jobkilled:v?mem[0-9a-z]+exceededlimit",
            "jobhasgoneover(?:cgroup)?memorylimit",
            "failedwithresult'oom-kill'",
            "systemd-oomdkilled",
            r"sendingsig(?:term|kill)toprocess[0-9]+uid[0-9]+",
            r"lowmemory!atorbelowsig(?:term|kill)limits",
            "crashedafterusingallavailableram",
            "notebooktriedtoallocatemorememorythanisavailable",
            "pleaseuseaninstancetypewithmorememory",
        ],
    ),
    (WorkerKilled, &[r"dataloaderworker\(pid[0-9]+\)iskilledbysignal:killed"]),
    (
        BusError,
        &[
            r"signal7\(sigbus\)",
            "(?:terminated|died)with(?:signal|<signals.)sigbus",
            "caughtsignal7.buserror",
            "fatalpythonerror:buserror",
        ],
    ),
    (
        Killed,
        &[
            r"signal9\((?:sigkill|killed)\)",
            "(?:terminated|died)with(?:signal|<signals.)sigkill",
            r"sigkill\(-9\)",
            "negsignal.sigkill",
            "wassentsigkill",
            "code=killed,status=9/kill",
        ],
    ),
    (
        Vanished,
        &[
            r"dataloaderworker\(pid\(s\)[0-9,]+\)exitedunexpectedly",
            "aprocessintheprocesspoolwasterminatedabruptly",
            "oneofthesubprocesseshasabruptlydied",
            "the(?:actor|worker)diedunexpectedly",
            "aworkerdiedorwaskilledwhileexecuting",
            "workerunexpectedlyexitswithaconnectionerrorcode2",
            "thekernel[^ ]{0,80}appearstohavedied",
            "thekernelcrashedwhileexecuting",
            r"sigkill_handler\]killingsubprocess",
            "leakedsemaphore(?:object)?stocleanupatshutdown",
        ],
    ),
    (
        Unrelated(Other::TimeLimit),
        &[r"duetotimelimit\*", "term_runlimit", "jobkilled:walltime[0-9]+exceededlimit"],
    ),
    (Unrelated(Other::Preempted), &[r"duetopreemption\*"]),
    (
        Unrelated(Other::Disk),
        &["nodewaslowonresource:ephemeral-storage", "ephemerallocalstorageusageexceeds"],
    ),
    (Unrelated(Other::FailedProbe), &["failedlivenessprobe,willberestarted"]),
    (
        Unrelated(Other::MissingLibrary),
        &[
            "couldnotloadlibrary(?:lib)?cudnn.{0,200}?(?:undefinedsymbol|cannotopensharedobject|errorcode12[67])",
        ],
    ),
    (Unrelated(Other::OnChipMemory), &["outofresource:sharedmemory"]),
    (
        Unrelated(Other::NativeCrash),
        &[r"signal11\(sigsegv\)", "withsignalsigsegv", "signal:segmentationfault"],
    ),
    (
        Unrelated(Other::KernelFault),
        &["anillegalmemoryaccesswasencountered", "device-sideasserttriggered", "memoryaccessfaultbygpu"],
    ),
    (Unrelated(Other::NcclCall), &["cudafailure[0-9]*'(?:invalid|peer|named|no|cuda|system|operation)"]),
    (Unrelated(Other::CollectiveTimeout), &["watchdogcaughtcollectiveoperationtimeout"]),
];

/// For one line as it is, less its prefixes: wordings that are too short to be safe once squeezed. The
/// first that fits counts.
pub const LINES: &[(FailureKind, &[&str])] = &[
    (Host, &[r"^MemoryError(?::.*)?$", r"Error: .*(?:Caught |<class ')MemoryError"]),
    // ComfyUI shows an error's text without its class.
    (AsyncAllocator, &[r"^(?:- \*\*Exception Message:\*\* )?Allocation on device$"]),
    (
        OomKilled(Enforcer::Slurm),
        &[
            // As sacct, seff, scontrol and Slurm's mail give a job's state.
            r"(?:^|[ \t|])OUT_OF_ME(?:MORY[ \t|]+0:125|\+)",
            r"^[0-9_]+(?:\.(?:batch|extern)[ \t]|(?:\.\w+)?\|).*\bOUT_OF_MEMORY\b",
            r"^(?:State: +|JobState=)OUT_OF_MEMORY",
            r"Job_id=.*, OUT_OF_MEMORY",
        ],
    ),
    // Older kernels give the reason on a line of its own.
    (OomKilled(Enforcer::Other), &[r"^Killed process [0-9]+.* total-vm:"]),
    (OomKilled(Enforcer::Container), &[r"[0-9]/[0-9]+[ \t]+OOMKilled"]),
    (
        Killed,
        &[
            // What a shell prints, perhaps at the end of a progress bar.
            r"(?:^|\])Killed(?:: 9)?$",
            r"(?:line [0-9]+: +|^|\]\+? +)[0-9]+ [Kk]illed(?:: 9)?(?:\s|$)",
            r"(?:^|\])zsh: killed\s",
            // glibc's translations.
            r"(?:^|\]|[0-9] +)(?:已杀死|已砍掉|強制終了|죽었음|Getötet|Processus arrêté|Terminado \(killed\)|Morto|Ucciso|Убито|Unicestwiony)(?:\s|$)",
            r"^\[[0-9]+\][+-] +Killed\s",
            r"^srun: error: .*tasks? [0-9,-]+: Killed",
            r"(?i-u:(?:exit|return)(?:ed with)?[ _]?(?:code|status)[ :=]*(?:-9|137))(?:[^0-9]|$)",
        ],
    ),
    (
        Unrelated(Other::NativeCrash),
        &[
            r"(?:^|\]|[0-9] |error: )Segmentation fault",
            // macOS has no /dev/shm.
            r"zsh: (?:segmentation fault|bus error)|[Bb]us error: 10",
            r"(?i-u:(?:exit|return)(?:ed with)?[ _]?(?:code|status)[ :=]*(?:-11|139))(?:[^0-9]|$)",
        ],
    ),
    (
        BusError,
        &[
            r"(?:^|\]|[0-9] )Bus error(?: +\(core dumped\)|$)",
            r"(?i-u:(?:exit|return)(?:ed with)?[ _]?(?:code|status)[ :=]*(?:-7|135))(?:[^0-9]|$)",
        ],
    ),
    (Unrelated(Other::HangUp), &[r"SignalException: Process [0-9]+ got signal: 1$"]),
    (Unrelated(Other::OwnError), &[r"\] exits with return code = [12]$"]),
    (
        Unfamiliar,
        &[
            r"(?:Error|Exception|error|what\(\)): .*(?i-u:out of (?:host |device )?memory|(?:not enough|insufficient) (?:gpu |video )*memory|(?:cannot|failed to|unable to|could not) allocate)",
            r"(?:OutOfMemory|ResourceExhausted)Error: ",
        ],
    ),
];

/// Text that, anywhere in a log, shows what started the job. The first that is there counts.
pub const LAUNCHERS: &[(&str, Launcher)] = &[
    (":sigkill_handler", Launcher::DeepSpeed),
    ("DeepSpeed info", Launcher::DeepSpeed),
    ("torch.distributed.elastic", Launcher::Other),
    ("torch/distributed/elastic", Launcher::Other),
    (") local_rank: ", Launcher::Other),
    ("ProcessExitedException", Launcher::Other),
    ("mpirun noticed", Launcher::Other),
];

/// Text that, anywhere in a log, shows a system other than Linux.
pub const SYSTEMS: &[(System, &[&str])] = &[
    (System::Windows, &["\\site-packages\\", "\\c10\\core\\", "[WinError", "python.exe", ":\\Users\\"]),
    (System::MacOs, &["/Library/Frameworks/", "/opt/homebrew/", "Killed: 9"]),
];

/// Text that, anywhere in a log, shows which program it is of.
pub const APPLICATIONS: &[(Application, &[&str])] = &[
    (
        Application::Server,
        &[
            "--mem-fraction-static",
            "gpu_memory_utilization",
            "gpu-memory-utilization",
            "/sglang/",
            "/vllm/",
            "text_generation_server",
            "text_generation_client",
        ],
    ),
    (
        Application::ImageMaker,
        &[
            "ComfyUI",
            "comfyui",
            "Error occurred when executing",
            "Exception during processing",
            "stable-diffusion-webui",
            "webui_forge",
            "sd-webui",
            "Fooocus",
            "invokeai",
            "InvokeAI",
        ],
    ),
    (
        Application::TextMaker,
        &[
            "text-generation-webui",
            "oobabooga",
            "KoboldAI",
            "exllamav2/",
            "tabbyAPI",
            "torchchat",
            "fastchat/serve",
            "/v1/chat/completions",
            "xinference",
        ],
    ),
];

/// What DeepSpeed's launcher prints for the other ranks, however the first one ended.
pub const ENDS_OTHER_RANKS: &str = "Killing subprocess";

/// The name that PyTorch gives a DataLoader worker's process.
pub const WORKER_NAME: &str = "pt_data_worker";

/// A frame that shows a process from `spawn` to be running the script's own top level again.
pub const RERUNS_SCRIPT: &str = "_fixup_main_from_";

/// Patterns that, anywhere in a log, show how many ranks there were. The first that is there counts.
pub const WORLD_SIZES: &[(WorldSize, &str)] = &[
    // DeepSpeed's launcher prints the command of its last rank.
    (WorldSize::One, r"sigkill_handler\] \[.*'--local_rank=0'"),
    // FairScale, as in Llama's own code.
    (
        WorldSize::One,
        r"model parallel with size 1\s+> initializing ddp with size 1\s+> initializing pipeline with size 1\b",
    ),
    (WorldSize::Many, r"local_rank[ :=]+[1-9]|\[rank[1-9]|process [1-9] terminated with"),
    (WorldSize::Many, r"(?:nproc.per.node|world_size|num_processes|num_gpus)[ :=]+(?:[2-9]|1[0-9])"),
    // What torchrun says only when it starts or ends several.
    (WorldSize::Many, "for each process to be 1 in default|closing signal SIG"),
];
