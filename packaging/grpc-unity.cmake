# Compiles gRPC's sources in batches, which cmake calls a unity build. Most of the time goes into headers that every
# source includes, so this is several times faster. .cargo/config.toml names this file as the toolchain of native builds.

if(DEFINED ENV{CMAKE_TOOLCHAIN_FILE})
  include("$ENV{CMAKE_TOOLCHAIN_FILE}")
endif()

function(berth_batch_grpc_sources)
  if(NOT TARGET grpc_unsecure)
    return()
  endif()
  set_target_properties(grpc_unsecure PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 24)
  # A release has no unwind tables, so code that handles an exception could never run.
  target_compile_options(grpc_unsecure PRIVATE "$<$<AND:$<CONFIG:MinSizeRel>,$<COMPILE_LANGUAGE:CXX>>:-fno-exceptions>")
  # Each of these has a private name that another source of its batch has too.
  set_source_files_properties(
    src/core/ext/filters/client_channel/lb_policy/weighted_target/weighted_target.cc
    src/core/ext/transport/chttp2/transport/bin_encoder.cc
    src/core/lib/event_engine/posix_engine/ev_poll_posix.cc
    src/core/lib/iomgr/ev_poll_posix.cc
    src/core/lib/iomgr/ev_epoll1_linux.cc
    src/core/lib/security/credentials/alts/grpc_alts_credentials_server_options.cc
    src/core/tsi/local_transport_security.cc
    PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  # Generated C, which is quick as it is.
  get_target_property(sources grpc_unsecure SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.c$")
  set_source_files_properties(${sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.19)
  cmake_language(DEFER CALL berth_batch_grpc_sources)
endif()
