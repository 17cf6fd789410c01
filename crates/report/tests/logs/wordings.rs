//! The words in which a death is reported.

use whyoom_import::{Error, read};

use crate::{FULL, says, through};

#[test]
fn the_kernels_whole_report_outranks_its_echoes() {
    let log = "[9.1] python invoked oom-killer: gfp_mask=0xcc0\n\
        [9.2] memory: usage 8388608kB, limit 8388608kB, failcnt 9\n\
        [9.3] oom-kill:constraint=CONSTRAINT_MEMCG,oom_memcg=/jobs/7,task=python,pid=5,uid=1\n\
        [9.4] Memory cgroup out of memory: Killed process 5 (python) total-vm:9kB, anon-rss:7340032kB, shmem-rss:0kB\n\
        Reason: OOMKilled\nExit Code: 137";
    says(log, &["cgroup's limit of 8 GiB", "a process of 7 GiB", "/jobs/7"]);
    says(
        "Out of memory: Killed process 5 (python) anon-rss:1048576kB",
        &["whole machine", "!scheduler's limit"],
    );
}

#[test]
fn other_wordings() {
    for (log, words) in [
        (
            "ValueError: To serve at least one request with the model's max seq len (9000), (4.00 GiB KV cache is \
             needed, which is larger than the available KV cache memory (2.00 GiB). Based on the available memory, \
             the estimated maximum model length is 4496.",
            "`max_model_len` to 4496",
        ),
        ("ValueError: No available memory for the cache blocks.", "no room for the server's KV cache"),
        (
            "The node was low on resource: memory. Container a was using 1Mi, request is 1Mi. Container b was using 3Gi, request is 1Gi, has larger",
            "3 GiB against a request of 1 GiB",
        ),
        ("slurmstepd: error: Job 7 exceeded memory limit (9 > 8), being killed", "Slurm killed"),
        ("srun: error: n1: task 0: Out Of Memory", "Slurm killed"),
        ("7.batch  batch  OUT_OF_ME+  0:125", "Slurm killed"),
        ("7.batch  batch  16752340K OUT_OF_ME+", "Slurm killed"),
        ("7|train|16G|OUT_OF_MEMORY|00:12:01", "Slurm killed"),
        (
            "State: OUT_OF_MEMORY (exit code 0)\nCores: 4\nMemory Efficiency: 99.86% of 16.00 GB",
            "limit of 16 GiB",
        ),
        (
            "JobID  ReqMem  MaxRSS  State\n6  8G  COMPLETED\n7  16Gn  FAILED\n7.batch  16Gn  15.9G  OUT_OF_ME+",
            "limit of 16 GiB",
        ),
        ("JobID|ReqMem|State\n7|4Gc|OUT_OF_MEMORY", "!4 GiB"),
        ("JobState=OUT_OF_MEMORY Reason=OutOfMemory\nReqTRES=cpu=4,mem=16G,node=1", "limit of 16 GiB"),
        ("   JobState=OUT_OF_MEMORY Reason=OutOfMemory Dependency=(null)", "Slurm killed"),
        ("Slurm Job_id=7 Name=train Failed, Run time 00:12:01, OUT_OF_MEMORY", "Slurm killed"),
        ("fit-0   0/1   OOMKilled   0   2m", "container was killed"),
        ("Error: Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)", "mps ran out"),
        ("run.sh: line 2: 71 Killed: 9   python a.py", "was killed"),
        ("RuntimeError: Couldn't open shared file mapping: <torch_1_2>, error code: <1455>", "commit limit"),
        (
            "RuntimeError: unable to mmap 9663676416 bytes from file <m.safetensors>: Cannot allocate memory (12)",
            "refused to map 9 GiB",
        ),
        ("RuntimeError: received 0 items of ancdata", "file descriptors"),
        (
            "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
            "often means",
        ),
        ("Bus error (core dumped)", "/dev/shm"),
        ("MemoryError: Unable to allocate 745. GiB for an array with shape (9,)", "one request of 745 GiB"),
        (
            "DefaultCPUAllocator: not enough memory: you tried to allocate 2147483648 bytes.",
            "this one request of 2 GiB",
        ),
        ("RuntimeError: DataLoader worker (pid(s) 7, 8) exited unexpectedly", "does not say how"),
        ("RuntimeError: There is not enough GPU video memory available!", "accelerator ran out"),
        ("RuntimeError: NPU out of memory. Tried to allocate 2.00 MiB (NPU 0;", "accelerator ran out"),
        ("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", "often means"),
        ("RayActorError: The actor died unexpectedly before finishing this task.", "does not say how"),
        ("Valid epoch 1:  9%|# | 1/11\nCUDA error: out of memory", "cause is a spike in evaluation"),
        (
            "kernel: x\nKilled process 7 (python) total-vm:9kB, anon-rss:2097152kB",
            "a process of 2 GiB was killed",
        ),
        ("RuntimeError: posix_memalign(&data, gAlignment, nbytes) == 0. 12 vs 0", "host memory ran out"),
        ("[saver.cpp] CUresult error  result=2 file=saver.cpp", "cuda ran out"),
        (
            "System memory low at node with IP 10.0.0.1. Used memory (30.00GB) / total capacity (31.00GB)\n\
             The worker died unexpectedly",
            "nearly full, at 30 GiB of 31 GiB",
        ),
        (
            "MPS backend out of memory (MPS allocated: 0 bytes, other allocations: 0 bytes, max allowed: 8.00 GB). \
             Tried to allocate 256 bytes on private pool.",
            "cause is a device that cannot give",
        ),
        (
            "CUDA out of memory. Tried to allocate 9.00 GiB. GPU 0 has a total capacity of 90.00 GiB of which 8.00 GiB \
             is free. Including non-PyTorch memory, this process has 42.00 GiB memory in use. Process 7 has 40.00 GiB \
             memory in use. Of the allocated memory 79.00 GiB is allocated by PyTorch, and 1.00 GiB is reserved by \
             PyTorch but unallocated.",
            "crowded out: 40 GiB",
        ),
        ("=>> PBS: job killed: walltime 3650 exceeded limit 3600\nKilled", "time limit"),
        ("RuntimeError: the arena is out of memory", "words that whyoom does not know"),
        ("*** JOB 7 ON n1 CANCELLED AT 2026-03-02T11:20:41 DUE TO TIME LIMIT ***\nKilled", "time limit"),
        ("The node was low on resource: ephemeral-storage.\nExit Code: 137", "low on disk"),
    ] {
        says(log, &[words]);
    }
}

#[test]
fn what_only_looks_like_an_error_is_not_known() {
    for log in [
        "\"OOMKilled\": false",
        "exit code 1370",
        "exitcode: -15",
        "how to avoid running out of memory",
        "KeyError: 3",
        "12 trials COMPLETED, 0 OUT_OF_MEMORY",
        "1712345678.123 INFO requeue on OUT_OF_MEMORY",
    ] {
        assert!(matches!(read("log", log.as_bytes()), Err(Error::NoError)), "{log}");
    }
}

#[test]
fn the_allocators_error_is_known_without_its_figures() {
    let old = "RuntimeError: cuda runtime error (2) : out of memory at /pytorch/torch/lib/THC/generic/THCStorage.cu:58";
    for log in [old, "INFO | Failed (CUDA out of memory) on sequence 4"] {
        says(log, &["the allocator's ordinary error", "!pinned"]);
    }
    says("See https://docs.ray.io/en/latest/ray-core/scheduling/ray-oom-prevention.html.", &["Ray"]);
    says("  0%|   | 0/30 [00:00<?, ?it/s]\n100%████| 30/30 [03:33<00:00, 1it/s]\nKilled", &["!step 0"]);
}

#[test]
fn deaths_that_only_a_launcher_or_a_server_tells_of() {
    let cleaning_up = "[INFO] [launch.py:315:sigkill_handler] Killing subprocess 80";
    says(cleaning_up, &["does not say how", "host memory", "offload"]);
    says(&format!("{FULL}\n{cleaning_up}"), &["cuda:0 is full"]);
    says("ERROR failed (exitcode: -9) local_rank: 5 (pid: 22)", &["each rank loading"]);
    says(
        "max_total_tokens=4096 is larger than the profiled value -561981.",
        &["no room for the server's KV cache"],
    );
    let gathering = through("go()", "torch/distributed/distributed_c10d.py", "all_gather_object");
    says(&(gathering + &FULL.replace("50.00 MiB", "184.00 GiB")), &["inconclusive", "ranks", "!too big"]);
}

#[test]
fn a_kill_is_known_in_other_shells_and_languages() {
    for log in [
        "已杀死",
        "Getötet",
        "run.sh: ligne 3 : 4711 Processus arrêté      python a.py",
        "[00:00<?, ?it/s]zsh: killed   python",
    ] {
        says(log, &["the program was killed"]);
    }
    says("Killed: 9", &["on Linux", "!dmesg"]);
}

#[test]
fn another_fault_is_named_unless_a_shortage_came_first() {
    for (log, words) in [
        (
            "[launch.py:324:sigkill_handler] Killing subprocess 4\nexits with return code = -11",
            "native code crashed",
        ),
        ("zsh: bus error  python a.py", "native code crashed"),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", "a GPU kernel failed"),
        ("ncclUnhandledCudaError: failed.\nCuda failure 1 'invalid argument'", "another reason"),
        ("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1)", "timed out"),
    ] {
        says(log, &["no shortage of memory", words]);
        says(&format!("{FULL}\n{log}"), &["cuda:0 is full"]);
    }
    says("Killed\nWatchdog caught collective operation timeout", &["was killed"]);
}

#[test]
fn an_error_is_known_without_its_class_and_counted_without_its_source() {
    says("Error occurred when executing Decode:\n\nAllocation on device\n", &["decode in tiles"]);
    let words = "No available memory for the cache blocks.";
    says(&format!("    raise ValueError(\"{words}\"\nValueError: {words}"), &["KV cache", "!2 errors"]);
}

#[test]
fn short_reports_keep_their_reporters_own_causes() {
    says("XPU out of memory. Tried to allocate 4.50 GiB", &["cause is the driver's limit of 4 GiB"]);
    says("Task was killed due to the node running low on memory.", &["too many tasks", "num_cpus"]);
}

#[test]
fn earlyoom_is_a_killer_too() {
    let log = "Jan 02 03:04:05 box earlyoom[8]: sending SIGTERM to process 77 uid 1000 \"python\": badness 900, VmRSS 20480 MiB";
    says(log, &["host memory ran out", "20 GiB"]);
}

#[test]
fn nccl_gives_its_request_and_fairscale_its_number_of_ranks() {
    says("box:7:9 [1] include/alloc.h:1 NCCL WARN Failed to CUDA calloc 2097152 bytes", &["2 MiB"]);
    let sizes = ["model parallel", "ddp", "pipeline"].map(|it| format!("> initializing {it} with size 1\n"));
    says(&(sizes.concat() + "failed (exitcode: -9) local_rank: 0 (pid: 8)"), &["was killed", "!each rank"]);
}

#[test]
fn a_stated_reason_outranks_the_kill_or_the_vague_error_that_follows() {
    let deepspeed =
        "[launch.py:315:sigkill_handler] Killing subprocess 7\n['python', 'a.py'] exits with return code = 1";
    for (log, words) in [
        (deepspeed, "an error of its own"),
        ("Exit Code: 137\nContainer server failed liveness probe, will be restarted", "liveness probe"),
        (
            "Could not load library libcudnn_ops.so.9: undefined symbol\nRuntimeError: GET was unable to find an engine",
            "LD_LIBRARY_PATH",
        ),
        ("api.SignalException: Process 8 got signal: 1", "SIGHUP"),
    ] {
        says(log, &["no shortage", words, "!maybe"]);
        says(&format!("{FULL}\n{log}"), &["cuda:0 is full"]);
    }
}

#[test]
fn a_memory_error_that_the_job_outlived_did_not_end_it() {
    let bar = "Epoch 11: 100%|###| 900/900 [07:01<00:00,  2.14it/s, loss=0.41]";
    says(&format!("{FULL}\n{bar}\nKeyError: 'best'"), &["went on after its memory error", "!is full"]);
    says(&format!("{bar}\n{FULL}\nKeyError: 'best'"), &["cuda:0 is full"]);
    says(&format!("{FULL}\n{bar}"), &["cuda:0 is full"]);
}

#[test]
fn clouds_and_schedulers_give_their_kills_and_limits() {
    let pod =
        "Reason: OOMKilled\nExit Code: 137\nLimits:\n  cpu: 8\n  memory: 24Gi\nRequests:\n  memory: 12Gi";
    let ray = "More than 95% of the memory on node a is used (59.9 / 62.8 GB).\nPID\tMEM\tCOMMAND\n9\t41.2GiB\tray::Buffer";
    for (log, words) in [
        (pod, "a limit of 24 GiB"),
        (ray, "likeliest cause is the node's largest process, which has 41.2 GiB"),
        ("error: Job 7 exceeded memory limit (67421004 > 67108864), being killed", "limit of 64 GiB"),
        ("OutOfMemoryError: Container killed due to memory usage", "the container was killed"),
        ("ClientError: Please use an instance type with more memory", "host memory ran out"),
        ("Process finished with exit code -1073741801 (0xC0000017)", "host memory ran out"),
        ("Usage of EmptyDir volume \"dshm\" exceeds the limit \"2Gi\".", "/dev/shm"),
    ] {
        says(log, &[words]);
    }
}

#[test]
fn a_traceback_that_was_run_together_reads_as_the_clean_one() {
    let lines = [
        "Traceback (most recent call last):",
        "File \"resume.py\", line 44, in <module>",
        "saved = torch.load(path)",
        "File \"/env/site-packages/torch/serialization.py\", line 607, in load",
        "return _load(archive, map_location)",
        &format!("RuntimeError: {FULL}"),
    ];
    for joint in ["\n", " "] {
        says(&lines.join(joint), &["onto the GPU that saved it", "resume.py:44"]);
    }
}

#[test]
fn a_shortage_is_not_hidden_by_what_comes_before_or_after_it() {
    says("Could not load library libcudnn_ops.so.9: undefined symbol\nKilled", &["was killed"]);
    says("Could not load library cudnn_ops64_9.dll. Error code 1455", &["commit limit"]);
    says(
        "DataLoader worker (pid(s) 7) exited unexpectedly\n['a.py'] exits with return code = 1",
        &["host memory"],
    );
    let shutdown = "Epoch 2 step 200 loss 0.4\nException ignored in: <function close>\nAttributeError: close";
    says(&format!("{FULL}\n{shutdown}"), &["cuda:0 is full"]);
    says(
        "Reason: OOMKilled\nRequests:\n memory: 32Gi\nproxy:\nLimits:\n memory: 1Gi",
        &["container", "!1 GiB"],
    );
}
