# MODULE/test_NAME.c is a cmocka program that ctest runs. MODULE/tool_NAME.c is a program that the
# Python tests drive. Both are built as tests/MODULE/FILE in the build folder.
pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)
# Homebrew has version 2, which deprecates assertions that version 1 has no others for.
if(cmocka_VERSION VERSION_GREATER_EQUAL 2)
  target_compile_options(PkgConfig::cmocka INTERFACE -Wno-deprecated-declarations)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} test_*.c tool_*.c)
if(NOT YOKE_VERBS)
  list(REMOVE_ITEM sources comm/test_rdma.c comm/tool_proxy_latency.c)
endif()
foreach(source ${sources})
  get_filename_component(module ${source} DIRECTORY)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${module}_${name} ${source})
  target_include_directories(${module}_${name} PRIVATE .)
  target_link_libraries(${module}_${name} PRIVATE yoke_internal PkgConfig::cmocka)
  set_target_properties(${module}_${name} PROPERTIES OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY ${module})
  if(name MATCHES "^test_")
    add_test(NAME ${module}/${name} COMMAND ${module}_${name})
    set_tests_properties(${module}/${name} PROPERTIES TIMEOUT 600
                         ENVIRONMENT "YOKE_DEVICE=cpu;YOKE_CACHE=${PROJECT_BINARY_DIR}/cache")
  endif()
endforeach()

target_sources(server_test_catalog PRIVATE ../src/server/catalog.c)

# The stand-in for Apple's verbs library, which tests have yoke load.
if(YOKE_VERBS)
  add_library(verbs_shim MODULE comm/shim/devices.c comm/shim/queues.c)
  target_include_directories(verbs_shim PRIVATE ../src ../include)
  set_target_properties(verbs_shim PROPERTIES C_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY comm)
  add_dependencies(comm_test_rdma verbs_shim yoke_program)
  target_compile_definitions(comm_test_rdma PRIVATE SHIM_LIBRARY="$<TARGET_FILE:verbs_shim>"
                                                    PROGRAM="$<TARGET_FILE:yoke_program>")
endif()

# The stand-in for NVIDIA's driver and NVRTC. The environment of `make test-all` has their headers on Linux.
file(GLOB wheel_headers ${PROJECT_SOURCE_DIR}/.venv-all/lib/python*/site-packages/nvidia/cu13/include)
find_path(CUDA_HEADERS nvrtc.h HINTS ${wheel_headers} /usr/local/cuda/include)
if(CUDA_HEADERS AND CMAKE_SYSTEM_NAME STREQUAL Linux AND NOT CMAKE_CROSSCOMPILING)
  file(GLOB shim_sources CONFIGURE_DEPENDS device/shim/*.c)
  add_library(cuda_shim MODULE ${shim_sources})
  target_include_directories(cuda_shim PRIVATE .)
  target_include_directories(cuda_shim SYSTEM PRIVATE ${CUDA_HEADERS})
  target_link_libraries(cuda_shim PRIVATE yoke_internal -Wl,--exclude-libs,ALL)
  set_target_properties(cuda_shim PROPERTIES LIBRARY_OUTPUT_DIRECTORY device)
endif()

# The stand-in for the Objective-C runtime and Metal.
if(CMAKE_SYSTEM_NAME STREQUAL Linux AND processor STREQUAL x86)
  file(GLOB shim_sources CONFIGURE_DEPENDS device/metal/*.c)
  add_library(metal_shim MODULE ${shim_sources})
  target_compile_definitions(metal_shim PRIVATE METAL_HEADERS="${CMAKE_CURRENT_SOURCE_DIR}/device/metal/include")
  target_link_libraries(metal_shim PRIVATE yoke_internal -Wl,--exclude-libs,ALL)
  set_target_properties(metal_shim PROPERTIES LIBRARY_OUTPUT_DIRECTORY device)
endif()

# Fails one allocation of the program that it is preloaded into.
if(CMAKE_SYSTEM_NAME STREQUAL Linux AND NOT YOKE_SANITIZE)
  add_library(fail_alloc MODULE cli/fail_alloc.c)
  target_include_directories(fail_alloc PRIVATE ../src ../include)
  target_link_libraries(fail_alloc PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(fail_alloc PROPERTIES C_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY cli)
endif()

# The kernels' harness again, with the x86 sets that a processor may lack emulated on AVX2.
find_path(SIMDE_FOLDER simde/x86/avx512.h)
if(processor STREQUAL x86 AND SIMDE_FOLDER)
  set(cpu ${PROJECT_SOURCE_DIR}/src/device/cpu)
  add_library(simde_sets OBJECT ${cpu}/kernels.c ${cpu}/x86/avx_vnni.c ${cpu}/x86/avx512.c ${cpu}/x86/avx512_bf16.c)
  target_compile_options(simde_sets PRIVATE ${avx2} -Og -Wno-psabi -include ${CMAKE_CURRENT_SOURCE_DIR}/device/simde.h)
  target_include_directories(simde_sets SYSTEM PRIVATE ${SIMDE_FOLDER})
  target_link_libraries(simde_sets PRIVATE yoke_internal)
  set_target_properties(simde_sets PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

  add_executable(simde_kernels device/test_kernels.c)
  target_include_directories(simde_kernels PRIVATE .)
  target_link_libraries(simde_kernels PRIVATE simde_sets yoke_internal PkgConfig::cmocka)
  set_target_properties(simde_kernels PROPERTIES RUNTIME_OUTPUT_DIRECTORY device EXPORT_COMPILE_COMMANDS OFF)
endif()

# The fuzz targets, for the seeded pass and, in the build of `make fuzz`, for libFuzzer.
file(GLOB targets CONFIGURE_DEPENDS fuzz/targets/*.c)
add_library(fuzz_targets OBJECT ${targets} fuzz/harness.c fuzz/mutate.c fuzz/walk.c)
target_include_directories(fuzz_targets PUBLIC .)
target_compile_definitions(fuzz_targets PRIVATE FUZZ_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/fuzz")
target_link_libraries(fuzz_targets PUBLIC yoke_internal)
target_link_libraries(fuzz_test_seeded PRIVATE fuzz_targets)
if(YOKE_SANITIZE MATCHES fuzzer)
  add_executable(fuzzer fuzz/libfuzzer.c)
  target_link_libraries(fuzzer PRIVATE fuzz_targets -fsanitize=fuzzer)
endif()
