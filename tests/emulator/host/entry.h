// What the runtime calls. g++ reads this after a kernel's source.
#pragma once

extern "C" {
[[gnu::visibility("default")]] extern const unsigned launch_bound = Kernel::THREADS;

[[gnu::visibility("default")]] void run_thread(const void* params) {
  einfold_kernel(*static_cast<const Kernel::Params*>(params));
}
}
