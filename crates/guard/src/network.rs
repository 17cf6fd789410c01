//! Sockets. Only loopback can be reached, and Unix sockets are files like any other.
//!
//! The seccomp filter lets an Internet socket be made only through `socket` here. So a program that
//! cannot be preloaded gets none, and neither does the C library's resolver, which would ask a name
//! server.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};

use libc::{AF_INET, AF_INET6, AF_UNIX, AT_FDCWD, sockaddr_un, socklen_t};
use whyoom_preload::{Guard, Note};

use crate::entries::to_create;
use crate::layer::{self, Found, Links};
use crate::path::{Name, Path};
use crate::sys::{Descriptor, Result, answer};

/// The offset of `sun_path`, after the family.
const PATH_START: usize = 2;

fn closed() -> Option<&'static Guard> {
    crate::settings().filter(|guard| guard.network)
}

fn report(guard: &Guard, host: String) {
    static SAID: AtomicBool = AtomicBool::new(false);
    // At once, since many libraries go on retrying for minutes.
    if !SAID.swap(true, Ordering::Relaxed) {
        let line = format!("whyoom: blocked a connection to {host}; --allow-network opens the network\n");
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
    Note::Blocked(host).leave(&guard.scratch);
}

/// A socket address as the program gave it.
#[derive(Clone, Copy)]
struct Address(*const c_void, socklen_t);

impl Address {
    fn parts<'a>(self) -> Option<(c_int, &'a [u8])> {
        // SAFETY: the program gives the address with its length.
        let bytes = (!self.0.is_null())
            .then(|| unsafe { std::slice::from_raw_parts(self.0.cast(), self.1 as usize) })?;
        let (family, rest) = bytes.split_first_chunk()?;
        Some((u16::from_ne_bytes(*family).into(), rest))
    }

    /// The address, if it is on the Internet and is not loopback. The unspecified one means loopback.
    fn outside(self) -> Option<SocketAddr> {
        let (family, rest) = self.parts()?;
        let (port, rest) = rest.split_first_chunk()?;
        let ip = match family {
            AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
            AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?).to_canonical(),
            _ => return None,
        };
        (!ip.is_loopback() && !ip.is_unspecified()).then(|| SocketAddr::new(ip, u16::from_be_bytes(*port)))
    }

    fn check(self) -> Result<()> {
        let Some((guard, address)) = closed().zip(self.outside()) else { return Ok(()) };
        report(guard, address.to_string());
        Err(libc::ENETUNREACH)
    }

    /// Calls `work` with this address, or with the real one if it is a Unix socket in the scratch layer.
    fn real<T>(self, find: impl FnOnce(Name) -> Result<Found>, work: impl FnOnce(Self) -> T) -> Result<T> {
        let Some((AF_UNIX, name @ [1..=255, ..])) = self.parts() else { return Ok(work(self)) };
        let name = Path::join(&[name])?;
        let Found::Real(mut path) = find(Name(name.ptr()))? else { return Ok(work(self)) };
        let mut address = sockaddr_un { sun_family: AF_UNIX as _, sun_path: [0; 108] };
        if path.bytes().len() >= address.sun_path.len() {
            path = short_name(path)?;
        }
        if path.bytes().len() >= address.sun_path.len() {
            return Err(libc::ENAMETOOLONG);
        }
        for (to, &from) in address.sun_path.iter_mut().zip(path.bytes()) {
            *to = from as c_char;
        }
        Ok(work(Self((&raw const address).cast(), (PATH_START + path.bytes().len() + 1) as socklen_t)))
    }

    fn destination<T>(self, work: impl FnOnce(Self) -> T) -> Result<T> {
        self.check()?;
        self.real(|name| layer::to_read(AT_FDCWD, name, Links::Follow), work)
    }
}

/// A name for `path` that fits a socket address: through a link to its folder, kept in the scratch
/// folder, so that other processes can use the name that `getsockname` gives.
fn short_name(path: Path) -> Result<Path> {
    let guard = crate::settings().ok_or(libc::ENAMETOOLONG)?;
    let mut folder = path.clone();
    folder.pop();
    let status = crate::sys::lstat(folder.c())?;
    let link = guard.scratch.join(format!("{:x}.{:x}", status.st_dev, status.st_ino));
    let mut short = Path::join(&[link.as_os_str().as_encoded_bytes()])?;
    crate::sys::unless(libc::EEXIST, syscall!(SYS_symlinkat, folder.ptr(), AT_FDCWD, short.ptr()))?;
    short.push(&path.bytes()[folder.bytes().len()..])?;
    Ok(short)
}

/// A server that listens on every interface hears only from loopback.
fn accept_local(server: c_int, address: *mut c_void, length: *mut socklen_t, flags: c_int) -> c_int {
    loop {
        // SAFETY: the program's arguments.
        let client = unsafe {
            original!(accept4(server => c_int, address => *mut c_void, length => *mut socklen_t, flags => c_int) -> c_int)
        };
        let (mut peer, mut room) = ([0_u8; 128], 128 as socklen_t);
        let known = client >= 0
            && closed().is_some()
            && syscall!(SYS_getpeername, client, peer.as_mut_ptr(), &raw mut room).is_ok();
        if !known || Address(peer.as_ptr().cast(), room.min(128)).check().is_ok() {
            return client;
        }
        drop(Descriptor(client));
    }
}

/// Launchers find their own ranks by the machine's name, whose address is not on loopback.
fn is_this_machine(host: &[u8]) -> bool {
    let mut own = [0_u8; 256];
    // SAFETY: the last byte is left as a terminator.
    unsafe { libc::gethostname(own.as_mut_ptr().cast(), own.len() - 1) };
    let rest = host.strip_prefix(Name(own.as_ptr().cast()).bytes());
    own[0] != 0 && rest.is_some_and(|rest| rest.is_empty() || rest[0] == b'.')
}

export! {
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
        let ordinary = matches!(kind & 0xf, libc::SOCK_STREAM | libc::SOCK_DGRAM);
        answer(-1, || match family {
            AF_INET | AF_INET6 if ordinary => syscall!(SYS_socket, family, kind, protocol),
            _ => syscall!(SYS_socket, family, kind, protocol, 0, 0, 0),
        })
    }

    fn bind(socket: c_int, address: *const c_void, length: socklen_t) -> c_int {
        let find = |name| to_create(AT_FDCWD, name).map_err(|error| if error == libc::EEXIST { libc::EADDRINUSE } else { error });
        answer(-1, || Address(address, length).real(find, |real| syscall!(SYS_bind, socket, real.0, real.1))?)
    }

    fn connect(socket: c_int, address: *const c_void, length: socklen_t) -> c_int {
        answer(-1, || Address(address, length).destination(|real| syscall!(SYS_connect, socket, real.0, real.1))?)
    }

    fn sendto(socket: c_int, data: *const c_void, size: usize, flags: c_int, address: *const c_void, length: socklen_t) -> isize {
        let send = |real: Address| syscall!(SYS_sendto, socket, data, size, flags, real.0, real.1);
        answer(-1, || Address(address, length).destination(send)?.map(|sent| sent as isize))
    }

    fn sendmsg(socket: c_int, message: Option<&libc::msghdr>, flags: c_int) -> isize {
        answer(-1, || {
            let mut message = *message.ok_or(libc::EFAULT)?;
            let sent = Address(message.msg_name, message.msg_namelen).destination(|real| {
                (message.msg_name, message.msg_namelen) = (real.0.cast_mut(), real.1);
                syscall!(SYS_sendmsg, socket, &raw const message, flags)
            });
            sent?.map(|sent| sent as isize)
        })
    }

    fn sendmmsg(socket: c_int, messages: *mut libc::mmsghdr, count: c_uint, flags: c_int) -> c_int {
        answer(-1, || {
            for index in 0..count as usize {
                // SAFETY: the program gives `count` messages.
                let message = unsafe { (*messages.add(index)).msg_hdr };
                Address(message.msg_name, message.msg_namelen).check()?;
            }
            syscall!(SYS_sendmmsg, socket, messages, count, flags)
        })
    }

    fn accept(server: c_int, address: *mut c_void, length: *mut socklen_t) -> c_int {
        accept_local(server, address, length, 0)
    }

    fn accept4(server: c_int, address: *mut c_void, length: *mut socklen_t, flags: c_int) -> c_int {
        accept_local(server, address, length, flags)
    }

    /// With no name server to ask, an address that is not in `/etc/hosts` is its own name.
    fn getnameinfo(address: usize, length: socklen_t, host: usize, host_room: socklen_t, service: usize, service_room: socklen_t, flags: c_int) -> c_int {
        // SAFETY: the program's arguments, perhaps with another flag.
        let ask = |flags: c_int| unsafe {
            original!(getnameinfo(
                address => usize, length => socklen_t, host => usize, host_room => socklen_t,
                service => usize, service_room => socklen_t, flags => c_int
            ) -> c_int)
        };
        match ask(flags) {
            libc::EAI_AGAIN if closed().is_some() => ask(flags | libc::NI_NUMERICHOST),
            status => status,
        }
    }

    fn getaddrinfo(host: Name, service: Name, hints: Option<&libc::addrinfo>, out: *mut c_void) -> c_int {
        // SAFETY: the program's arguments, perhaps with another host.
        let ask = |host: Name| unsafe {
            original!(getaddrinfo(host => Name, service => Name, hints => Option<&libc::addrinfo>, out => *mut c_void) -> c_int)
        };
        let numeric = hints.is_some_and(|hints| hints.ai_flags & libc::AI_NUMERICHOST != 0);
        let Some(guard) = closed().filter(|_| !numeric) else { return ask(host) };
        if is_this_machine(host.bytes()) {
            let six = hints.is_some_and(|hints| hints.ai_family == AF_INET6);
            return ask(Name(if six { c"::1" } else { c"127.0.0.1" }.as_ptr()));
        }
        let status = ask(host);
        if matches!(status, libc::EAI_AGAIN | libc::EAI_SYSTEM | libc::EAI_NONAME) && !matches!(host.bytes(), b"" | b"localhost") {
            report(guard, String::from_utf8_lossy(host.bytes()).into_owned());
        }
        status
    }
}
