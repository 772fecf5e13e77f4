attributes #0 = { nounwind "target-cpu"="x86-64" "target-features"="+sse2" }

; CPUID is slow in a virtual machine, so a positive result is stored.
@has_avx2 = internal global i8 0

define internal i1 @is_processor_supported() #0 {
  %stored = load atomic i8, ptr @has_avx2 monotonic, align 1
  %is_known = icmp ne i8 %stored, 0
  br i1 %is_known, label %supported, label %query
query:
  %leaf1 = call { i32, i32, i32, i32 } asm "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"(i32 1, i32 0)
  %ecx = extractvalue { i32, i32, i32, i32 } %leaf1, 2
  %avx_bits = and i32 %ecx, u0x38401000  ; FMA, MOVBE, OSXSAVE, AVX and F16C
  %has_avx = icmp eq i32 %avx_bits, u0x38401000
  br i1 %has_avx, label %query_extended, label %unsupported
query_extended:
  %xcr0 = call { i32, i32 } asm sideeffect "xgetbv", "={ax},={dx},{cx}"(i32 0)
  %states = extractvalue { i32, i32 } %xcr0, 0
  %vector_states = and i32 %states, 6  ; the operating system saves the XMM and YMM registers
  %leaf7 = call { i32, i32, i32, i32 } asm "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"(i32 7, i32 0)
  %ebx = extractvalue { i32, i32, i32, i32 } %leaf7, 1
  %avx2_bits = and i32 %ebx, u0x128  ; BMI1, AVX2 and BMI2
  %bits = or i32 %vector_states, %avx2_bits
  %has_all = icmp eq i32 %bits, u0x12E
  br i1 %has_all, label %store, label %unsupported
store:
  store atomic i8 1, ptr @has_avx2 monotonic, align 1
  br label %supported
supported:
  ret i1 true
unsupported:
  ret i1 false
}
