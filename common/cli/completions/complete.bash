# Tab completion for runutils. Turn it on with: eval "$(TOOL --completions bash)"

# Added to, not reset: tools that were installed one by one each bring a copy of this script.
declare -gA _runutils_takes _runutils_spellings _runutils_operands

_runutils_option() {
    local spelling
    for spelling in "${@:4}"; do
        [[ ${_runutils_takes["$1 $spelling"]-} ]] || _runutils_spellings[$1]+=" $spelling"
        _runutils_takes["$1 $spelling"]=$2
    done
}

_runutils_command() {
    _runutils_operands[$1]=$2
    complete -F _runutils "${1%% *}"
}

# Bash cuts words at = and : too. Join them again, up to the cursor, noting where each began.
_runutils_read_line() {
    local rest=${COMP_LINE:0:COMP_POINT} blanks piece index
    for ((index = 0; index <= COMP_CWORD; index++)); do
        blanks=${rest%%[![:space:]]*}
        rest=${rest#"$blanks"}
        piece=${COMP_WORDS[index]-}
        ((index < COMP_CWORD)) || piece=$rest
        if [[ $blanks ]] || ((index == 0)); then
            words+=("$piece") indexes+=("$index") offsets+=($((COMP_POINT - ${#rest})))
        else
            words[-1]+=$piece
        fi
        rest=${rest#"$piece"}
    done
}

# Read a word of options. If one takes a value, set `takes`, and `attached` to the rest.
_runutils_read_options() {
    local spelling=${1%%=*} rest=${1:1} found
    while [[ $rest ]]; do
        if [[ $1 == --* ]]; then rest=${1#"$spelling"}; else spelling=-${rest:0:1} rest=${rest:1}; fi
        found=${_runutils_takes["$tool $spelling"]-flag}
        case $found in
            flag) ;;
            mode*) operands=${found#mode } ;;
            *)
                takes=$found attached=$rest
                return
                ;;
        esac
        [[ $1 != --* ]] || return 0
    done
}

# Offer what compgen finds for `value`, the end of the word. Readline replaces only `typed`.
_runutils_offer() {
    local lead=${current%"$value"} kept=${current%"$typed"} match
    while IFS= read -r match; do
        match=$lead$match
        COMPREPLY+=("${match#"$kept"}")
    done < <(compgen "$@" -- "$value")
}

# Readline knows best how to quote a name, but does not see one that is joined to a letter.
_runutils_path() {
    if [[ $typed == -* && $value != "$current" ]]; then
        _runutils_offer "$1"
        compopt -o filenames -o nospace
    else
        compopt -o "$2"
    fi
}

_runutils_value() {
    case $takes in
        files) _runutils_path -f default ;;
        directories) _runutils_path -d dirnames ;;
        variables) _runutils_offer -e ;;
        commands) _runutils_offer -c ;;
        list*) value=${value##*,} && _runutils_offer -W "${takes#list}" ;;
        words*) _runutils_offer -W "${takes#words}" ;;
    esac
}

# Quotes, ~ and a leading variable are understood. Nothing on the line is ever run.
_runutils_jobs() {
    local path ids variable='^\$\{?([A-Za-z_][A-Za-z_0-9]*)\}?(.*)'
    IFS= read path <<<"${directory//[\"\']/}"
    [[ $path == \~ || $path == \~/* ]] && path=$HOME${path:1}
    [[ $path =~ $variable ]] && path=${!BASH_REMATCH[1]-}${BASH_REMATCH[2]}
    ids=$(CDPATH='' builtin cd -- "${path:-${NQDIR:-.}}" 2>/dev/null && compgen -G ',*')
    ids=$(grep -E '^,[0-9a-f]{11}\.[0-9]+$' <<<"$ids")
    _runutils_offer -W "$ids"
}

_runutils_subcommands() {
    local name names=''
    for name in "${!_runutils_operands[@]}"; do
        [[ $name != "$tool "* ]] || names+=" ${name#* }"
    done
    _runutils_offer -W "$names"
}

# Complete as if the line began at word $1.
_runutils_wrapped() {
    local name=${words[$1]} skipped=${indexes[$1]} offset=${offsets[$1]} spec
    if (($1 == ${#words[@]} - 1)); then
        compopt -o filenames
        mapfile -t COMPREPLY < <(compgen -c -- "$typed")
        return
    fi
    COMP_WORDS=("${COMP_WORDS[@]:skipped}") COMP_CWORD=$((COMP_CWORD - skipped))
    COMP_LINE=${COMP_LINE:offset} COMP_POINT=$((COMP_POINT - offset))
    for _ in first again; do
        spec=$(exec 2>/dev/null; complete -p -- "$name" || complete -p -- "${name##*/}" || complete -pD)
        if [[ -z $spec ]]; then
            compopt -o bashdefault -o default
            return
        fi
        _runutils_follow "$spec" "$name" "$typed" "${COMP_WORDS[COMP_CWORD - 1]}"
        # 124 is how a loader, such as bash-completion's, says that it has set up a completion.
        (($? == 124)) || return 0
    done
}

# Do what the `complete` command in $1 says. The rest are the arguments of its function.
_runutils_follow() {
    local -a spec actions=()
    local index handler='' program='' status=0
    eval "spec=($1)"
    shift
    for ((index = 1; index < ${#spec[@]} - 1; index++)); do
        case ${spec[index]} in
            -F) handler=${spec[++index]} ;;
            -C) program=${spec[++index]} ;;
            -o) compopt -o "${spec[++index]}" ;;
            -[AGWXPS]) actions+=("${spec[index]}" "${spec[++index]}") ;;
            -[df]) actions+=("${spec[index]}") && compopt -o filenames ;;
            *) actions+=("${spec[index]}") ;;
        esac
    done
    [[ -z $handler ]] || "$handler" "$@" || status=$?
    mapfile -t -O "${#COMPREPLY[@]}" COMPREPLY < <(
        ((${#actions[@]} == 0)) || compgen "${actions[@]}" -- "$2"
        export COMP_LINE COMP_POINT
        [[ -z $program ]] || eval "$program"' "$@"'
    )
    return "$status"
}

_runutils() {
    local tool=${1##*/} typed=${2#[=:]} position=1 takes='' directory='' ended='' attached word
    local -a words=() indexes=() offsets=()
    COMPREPLY=()
    _runutils_read_line
    local current=${words[-1]} last=$((${#words[@]} - 1))
    if ((last > 1)) && [[ ${_runutils_operands["$tool ${words[1]}"]-} ]]; then
        tool+=" ${words[position++]}"
    fi
    local operands=${_runutils_operands[$tool]-command}
    for (( ; position < last; position++)); do
        word=${words[position]} attached=''
        if [[ $takes ]]; then
            attached==$word
        elif [[ -z $ended && $word == -- ]]; then
            ended=yes
        elif [[ -z $ended && $word == -?* ]]; then
            _runutils_read_options "$word"
        elif [[ $operands == command ]]; then
            _runutils_wrapped "$position"
            return 0
        elif [[ $operands == queue ]]; then
            operands=command ended=''
        fi
        if [[ $attached ]]; then
            [[ $takes != directories ]] || directory=${attached#=}
            takes=''
        fi
    done
    local value=$current
    if [[ -z $takes$ended && $current == -?* ]]; then
        attached=''
        _runutils_read_options "$current"
        if [[ $attached ]]; then value=${attached#=}; else takes=''; fi
    fi
    if [[ $takes ]]; then
        _runutils_value
    elif [[ -z $ended && $current == -* ]]; then
        _runutils_offer -W "${_runutils_spellings[$tool]-}"
    else
        case $operands in
            command) _runutils_wrapped "$last" ;;
            jobs) _runutils_jobs ;;
            subcommand) ((last > 1)) || _runutils_subcommands ;;
        esac
    fi
    return 0
}
